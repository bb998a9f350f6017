#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "client/http_connection.hpp"
#include "kvferry/client.hpp"

namespace kvferry::server {

/// The way to one server for any number of threads: kept connections, TLS, tokens, and one safe retry.
class ServerConnections {
 public:
  struct Result {
    HttpConnection::Reply reply;
    std::optional<HttpConnection> connection;  ///< Only for a reply that is a first line.
  };

  ServerConnections(std::string_view url, ClientOptions const& options);

  /// `wait` is how long the server was asked to hold its answer. Any status is a result.
  Result send(HttpConnection::Message message, Duration wait = {});

  detail::Address const& server() const { return server_; }

 private:
  Result sendOnce(HttpConnection::Message message, Duration wait);
  HttpConnection takeConnection();
  ClientTls const& tls();

  detail::Address server_;
  Duration timeout_;
  bool insecure_;
  std::atomic<bool> alwaysTls_;  ///< The URL or the server has asked for it. Nothing turns it off again.
  ClientTls::Trust trust_;
  bool tokensFollowSecrets_;
  std::vector<std::string> tokens_;  ///< Several while secrets rotate. Never empty.
  std::atomic<std::size_t> accepted_ = 0;

  std::mutex mutex_;
  std::optional<ClientTls> tls_;  ///< Made when first needed.
  std::vector<HttpConnection> idle_;
};

}  // namespace kvferry::server
