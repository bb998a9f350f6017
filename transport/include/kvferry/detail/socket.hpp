#pragma once

#include "kvferry/detail/address.hpp"
#include "kvferry/detail/system.hpp"

namespace kvferry::detail {

/// A listening TCP socket. It and the sockets that it accepts are non-blocking and closed on exec.
class Listener {
 public:
  struct Accepted {
    FileDescriptor socket;
    Address remote;
    int error = 0;  ///< Why there is no socket. 0 if nobody is waiting.
  };

  /// A name binds to its first IPv4 address, if it has one. Throws System for a port in use, and InvalidArgument for
  /// a host that does not resolve, or that is not loopback when `beyondLoopback` is false.
  Listener(Address const& address, bool beyondLoopback);

  /// The numeric address and the port that were bound.
  Address const& address() const { return address_; }
  int fd() const { return socket_.get(); }

  Accepted accept() const;

 private:
  FileDescriptor socket_;
  Address address_;
};

/// Waits up to `timeout` for DNS, and as long again to connect. The socket is tuned, non-blocking and closed on exec.
/// Throws Unreachable.
FileDescriptor connectTo(Address const& address, Duration timeout);

/// This host's numeric address on the route to `host`. Sends nothing, but may block on DNS.
std::string addressTowards(std::string const& host);

/// The numeric address of each end of a connected socket. One that is IPv4 mapped into IPv6 is given as IPv4.
/// Empty if the connection has gone.
std::string localHostOf(int socket);
std::string remoteHostOf(int socket);

/// How a non-blocking connect() ended: 0, or a value of errno.
int pendingError(int socket);

/// Sends small writes at once, and probes an idle connection, so that one to a vanished host ends within a minute.
void tuneConnection(int socket);

}  // namespace kvferry::detail
