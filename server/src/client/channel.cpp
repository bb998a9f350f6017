#include "client/channel.hpp"

#include "kvferry/detail/control.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/server.hpp"

namespace kvferry::server {
namespace {

constexpr std::size_t kMaxIdleConnections = 256;

detail::Address addressOf(std::string_view url) {
  constexpr std::string_view kScheme = "http://";
  auto rest = url.substr(url.starts_with(kScheme) ? kScheme.size() : 0);
  if (rest.ends_with('/')) rest.remove_suffix(1);
  if (rest.find('/') != std::string_view::npos) {
    detail::fail(ErrorCode::InvalidArgument, "'{}' is not a server's URL: write http://HOST:PORT",
                 detail::printable(url));
  }
  auto address = detail::Address::parse(rest);
  if (address.port == 0) address.port = 80;
  return address;
}

std::vector<std::string> tokensOf(ClientOptions const& options) {
  if (!options.token.empty()) return {options.token};
  auto tokens = options.secret.empty() ? detail::secretsFromEnvironment() : std::vector{options.secret};
  for (auto& token : tokens) token = detail::bearerToken(token);
  if (tokens.empty()) tokens.emplace_back();
  return tokens;
}

}  // namespace

Channel::Channel(std::string_view url, ClientOptions const& options)
    : server_(addressOf(url)), timeout_(options.timeout), tokens_(tokensOf(options)) {}

Channel::Result Channel::send(HttpConnection::Message message, Duration wait) {
  if (message.method == "POST" || message.method == "PUT") message.idempotencyKey = detail::randomId();
  auto const first = accepted_.load();
  bool mayRepeat = true;
  for (std::size_t refused = 0;;) {
    auto const index = (first + refused) % tokens_.size();
    message.token = tokens_[index];
    try {
      auto result = sendOnce(message, wait);
      if (result.reply.status == 401 && ++refused < tokens_.size()) continue;
      accepted_ = index;
      return result;
    } catch (Error const& error) {
      if (error.code() != ErrorCode::PeerLost || !std::exchange(mayRepeat, false)) throw;
    }
  }
}

Channel::Result Channel::sendOnce(HttpConnection::Message const& message, Duration wait) {
  auto connection = takeConnection();
  auto reply = connection.exchange(message, std::min(timeout_, Duration::max() - wait) + wait);
  if (message.firstLineOnly) return {std::move(reply), std::move(connection)};
  std::scoped_lock const lock(mutex_);
  if (idle_.size() < kMaxIdleConnections) idle_.push_back(std::move(connection));
  return {std::move(reply)};
}

HttpConnection Channel::takeConnection() {
  for (std::unique_lock lock(mutex_); !idle_.empty();) {
    auto connection = std::move(idle_.back());
    idle_.pop_back();
    if (connection.reusable()) return connection;
  }
  return {server_, timeout_};
}

}  // namespace kvferry::server
