#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "kvferry/detail/address.hpp"
#include "kvferry/detail/system.hpp"

/// Plain blocking sockets. Every call on one gives up after a minute without progress, and throws System.
namespace kvferry::tools {

/// On a free port.
detail::FileDescriptor listenTcp(std::string const& host);
std::uint16_t portOf(detail::FileDescriptor const& listener);
detail::FileDescriptor acceptFrom(detail::FileDescriptor const& listener);
detail::FileDescriptor connectTcp(detail::Address const& address);

void sendAll(detail::FileDescriptor const& socket, std::span<std::byte const> bytes);
void receiveAll(detail::FileDescriptor const& socket, std::span<std::byte> bytes);

/// This host's numeric address on the route to `host`. Sends nothing.
std::string addressTowards(std::string const& host);

/// A line of text that this user's processes on this host can look up by name. It vanishes with its process.
class Notice {
 public:
  Notice(std::string const& name, std::string text);

  /// Answers the readers that are waiting.
  void serve() const;

  /// Nothing if there is no such notice yet.
  static std::optional<std::string> read(std::string const& name);

 private:
  detail::FileDescriptor listener_;
  std::string text_;
};

}  // namespace kvferry::tools
