#pragma once

#include "http/exchange.hpp"
#include "kvferry/detail/socket.hpp"

namespace kvferry::server {

class ServerTls;

/// HTTP/1.1 on Boost.Beast, plain and through TLS on one port, with bounds on every size and wait.
class HttpServer {
 public:
  struct Options {
    Duration timeout;
    std::size_t maxRequests = 0;
    std::shared_ptr<ServerTls const> tls;  ///< May be null.
    std::function<void(ExchangePtr const&)> handle;
    std::function<Response(Error const&)> describe;
  };

  /// `listener` must outlive this.
  HttpServer(Reactor& reactor, detail::Listener const& listener, Options options);

  /// Whose header has come, and whose response is not complete.
  std::size_t requestsInFlight() const;

  struct Shared;

 private:
  void acceptSome();
  void startAccepting();
  void pauseAccepting();

  Reactor& reactor_;
  detail::Listener const& listener_;
  std::shared_ptr<Shared> shared_;
  Subscription accepting_;
};

}  // namespace kvferry::server
