#include "client/channel.hpp"

#include "kvferry/detail/control.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/server.hpp"
#include "kvferry/detail/text.hpp"

namespace kvferry::server {
namespace {

constexpr std::size_t kMaxIdleConnections = 256;

constexpr std::string_view kPlainScheme = "http://";
constexpr std::string_view kTlsScheme = "https://";
constexpr unsigned kUpgradeRequired = 426;

detail::Address addressOf(std::string_view url) {
  auto rest = url;
  for (auto const scheme : {kPlainScheme, kTlsScheme}) {
    if (url.starts_with(scheme)) rest.remove_prefix(scheme.size());
  }
  if (rest.ends_with('/')) rest.remove_suffix(1);
  if (rest.find('/') != std::string_view::npos) {
    detail::fail(ErrorCode::InvalidArgument, "'{}' is not a server's URL: write https://HOST:PORT or http://HOST:PORT",
                 detail::printable(url));
  }
  auto address = detail::Address::parse(rest);
  if (address.port == 0) address.port = url.starts_with(kTlsScheme) ? 443 : 80;
  return address;
}

bool insecureByEnvironment() {
  auto const value = detail::lowerCase(detail::variable("KVFERRY_INSECURE"));
  return value == "true" || value == "1" || value == "yes" || value == "on";
}

ClientTls::Trust trustOf(std::string_view url, ClientOptions const& options) {
  ClientTls::Trust trust{
      .secrets = options.secret.empty() ? detail::secretsFromEnvironment() : std::vector{options.secret},
      .caFile = options.caFile.empty() ? detail::variable("KVFERRY_CA_FILE") : options.caFile};
  trust.systemAuthorities = url.starts_with(kTlsScheme) && trust.caFile.empty();
  return trust;
}

}  // namespace

ServerConnections::ServerConnections(std::string_view url, ClientOptions const& options)
    : server_(addressOf(url)),
      timeout_(options.timeout),
      insecure_(options.insecure.value_or(insecureByEnvironment())),
      alwaysTls_(url.starts_with(kTlsScheme)),
      trust_(trustOf(url, options)),
      tokensFollowSecrets_(options.token.empty() && !trust_.secrets.empty()),
      tokens_{options.token} {
  if (!tokensFollowSecrets_) return;
  tokens_.clear();
  for (auto const& secret : trust_.secrets) tokens_.push_back(detail::bearerToken(secret));
}

ServerConnections::Result ServerConnections::send(HttpConnection::Message message, Duration wait) {
  if (message.method == "POST" || message.method == "PUT") message.idempotencyKey = detail::randomId();
  auto const first = accepted_.load();
  bool mayRepeat = true;
  for (std::size_t refused = 0;;) {
    auto const index = (first + refused) % tokens_.size();
    message.token = tokens_[index];
    try {
      bool const mayBePlain = !alwaysTls_;
      auto result = sendOnce(message, wait);
      // Behind a forwarded port, the server does not see that its caller used loopback.
      if (result.reply.status == kUpgradeRequired && mayBePlain) {
        alwaysTls_ = true;
        continue;
      }
      if (result.reply.status == 401 && ++refused < tokens_.size()) continue;
      accepted_ = index;
      return result;
    } catch (Error const& error) {
      if (error.code() != ErrorCode::PeerLost || !std::exchange(mayRepeat, false)) throw;
    }
  }
}

ServerConnections::Result ServerConnections::sendOnce(HttpConnection::Message message, Duration wait) {
  auto connection = takeConnection();
  // While secrets rotate, whoever has only the old one must not be given the new one's token.
  if (auto const proven = connection.provenSecret(); proven && tokensFollowSecrets_) message.token = tokens_[*proven];
  auto reply = connection.exchange(message, std::min(timeout_, Duration::max() - wait) + wait);
  if (message.firstLineOnly) return {std::move(reply), std::move(connection)};
  std::scoped_lock const lock(mutex_);
  if (idle_.size() < kMaxIdleConnections) idle_.push_back(std::move(connection));
  return {std::move(reply)};
}

HttpConnection ServerConnections::takeConnection() {
  for (std::unique_lock lock(mutex_); !idle_.empty();) {
    auto connection = std::move(idle_.back());
    idle_.pop_back();
    if (connection.reusable() && (connection.encrypted() || !alwaysTls_)) return connection;
  }
  HttpConnection connection(server_, timeout_);
  if (alwaysTls_ || (!insecure_ && !connection.toLoopback())) connection.startTls(tls(), timeout_);
  return connection;
}

ClientTls const& ServerConnections::tls() {
  std::scoped_lock const lock(mutex_);
  if (!tls_) tls_.emplace(trust_);
  return *tls_;
}

}  // namespace kvferry::server
