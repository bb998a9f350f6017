#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "kvferry/detail/socket.hpp"

/// Plain blocking sockets. Every call on one gives up after a minute without progress, and throws.
namespace kvferry::tools {

/// `type` may carry SOCK_NONBLOCK.
detail::FileDescriptor openSocket(int family, int type);

detail::FileDescriptor acceptFrom(detail::Listener const& listener);
detail::FileDescriptor connectTcp(detail::Address const& address);

void sendAll(detail::FileDescriptor const& socket, std::span<std::byte const> bytes);
void receiveAll(detail::FileDescriptor const& socket, std::span<std::byte> bytes);

/// This host's numeric address on the route to `host`. Sends nothing.
std::string addressTowards(std::string const& host);

}  // namespace kvferry::tools
