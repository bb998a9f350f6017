#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "client/http_connection.hpp"
#include "kvferry/client.hpp"

namespace kvferry::server {

/// The way to one server for any number of threads: kept connections, tokens, and one safe retry.
class Channel {
 public:
  struct Result {
    HttpConnection::Reply reply;
    std::optional<HttpConnection> connection;  ///< Only for a reply that is a first line.
  };

  Channel(std::string_view url, ClientOptions const& options);

  /// `wait` is how long the server was asked to hold its answer. Any status is a result.
  Result send(HttpConnection::Message message, Duration wait = {});

  detail::Address const& server() const { return server_; }

 private:
  Result sendOnce(HttpConnection::Message const& message, Duration wait);
  HttpConnection takeConnection();

  detail::Address server_;
  Duration timeout_;
  std::vector<std::string> tokens_;  ///< Several while secrets rotate. Never empty.
  std::atomic<std::size_t> accepted_ = 0;

  std::mutex mutex_;
  std::vector<HttpConnection> idle_;
};

}  // namespace kvferry::server
