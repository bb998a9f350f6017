#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "http/stream.hpp"
#include "kvferry/detail/address.hpp"
#include "kvferry/detail/server.hpp"
#include "kvferry/detail/system.hpp"
#include "tls/client_tls.hpp"

namespace kvferry::server {

using RedisCommand = std::vector<std::string>;

/// How to reach a Redis or Valkey server.
struct RedisTarget {
  /// Reads the files that the options name. Throws InvalidArgument, whose message never has the password.
  explicit RedisTarget(detail::DirectoryOptions const& options);

  /// Null without TLS.
  Owned<SSL> newSession() const;

  detail::Address address;
  std::vector<RedisCommand> greeting;  ///< Logs in, and selects the database.
  std::optional<ClientTls> tls;
  std::string certFile;
};

/// A blocking connection, which is made when it is needed and again after a failure.
///
/// hiredis writes and reads the protocol. The socket is ours, because Debian 12's hiredis has no TLS, and because a
/// whole exchange needs one deadline.
class RedisConnection {
 public:
  /// The strings of an answer: those in an array, or one for any other kind. A nil is empty, and a number decimal.
  using Reply = std::vector<std::string>;

  explicit RedisConnection(RedisTarget const& target) : target_(target) {}

  /// Sends the commands together, and gives a reply for each. Throws if one is an error, or at the deadline.
  std::vector<Reply> run(std::span<RedisCommand const> commands, TimePoint deadline);

 private:
  void connect(TimePoint deadline);
  std::vector<Reply> exchange(std::span<RedisCommand const> commands, TimePoint deadline);

  /// Repeats a step of the stream until it moves some bytes, and returns how many.
  std::size_t advance(TimePoint deadline, auto step);

  RedisTarget const& target_;
  detail::FileDescriptor socket_;
  HttpStream stream_;
};

}  // namespace kvferry::server
