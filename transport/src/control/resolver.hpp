#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "control/socket_address.hpp"

namespace kvferry::detail::transport {

/// Looks each address up on a thread of its own, which nothing waits for: getaddrinfo cannot be interrupted, and one
/// slow name must hold up neither the others nor shutdown.
class Resolver {
 public:
  struct Result {
    std::string address;  ///< Address::toString() of what was asked.
    std::vector<SocketAddress> endpoints;
    std::string failure;  ///< Why there are none.
  };

  /// `deliver` runs on any thread, and never after the destructor has returned.
  explicit Resolver(std::function<void(Result)> deliver);
  ~Resolver();

  /// Joins a look-up of the same address that is under way. Throws Busy if too many others are.
  void lookUp(Address const& address);

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;
};

}  // namespace kvferry::detail::transport
