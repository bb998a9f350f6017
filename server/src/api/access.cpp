#include "api/access.hpp"

#include <openssl/crypto.h>
#include <strings.h>

#include <algorithm>
#include <utility>

#include "http/hosts.hpp"
#include "kvferry/detail/log.hpp"

namespace kvferry::server {
namespace {

detail::Sha256::Value sha256(std::string_view bytes) { return detail::Sha256().add(bytes).finish(); }

/// Comparing digests, and all of them, takes the same time whatever was presented.
bool isAmong(detail::Sha256::Value const& presented, std::vector<detail::Sha256::Value> const& valid) {
  bool found = false;
  for (auto const& digest : valid) found |= CRYPTO_memcmp(digest.data(), presented.data(), digest.size()) == 0;
  return found;
}

std::string_view credentialsOf(std::string const& authorization) {
  constexpr std::string_view kScheme = "Bearer ";
  if (::strncasecmp(authorization.c_str(), kScheme.data(), kScheme.size()) != 0) return {};
  return std::string_view(authorization)
      .substr(std::min(authorization.find_first_not_of(' ', kScheme.size()), authorization.size()));
}

}  // namespace

AccessPolicy::AccessPolicy(detail::ServerOptions const& options)
    : requiresHttps_(detail::requiresHttps(options)), hosts_(detail::ownHosts(options)) {
  for (auto const& secret : options.transceiver.secrets) {
    tokens_.push_back(sha256(detail::bearerToken(secret)));
    secrets_.push_back(sha256(secret));
  }
}

void AccessPolicy::check(Request const& request) {
  if (requiresHttps_ && !request.encrypted && !request.fromLoopback) {
    refuse(426, ErrorCode::Unauthenticated,
           "beyond loopback this server takes only HTTPS: use https:// on the same port. Unless the server has its own "
           "certificate, `kvferry certificate` prints the one to trust, as for curl --cacert");
  }
  tokens_.empty() ? checkNotFromBrowser(request) : checkToken(request);
}

/// Loopback keeps other hosts out, but not a page that is open in a browser on this one. A page of another origin sends
/// Origin. One whose own name has been pointed at this server does not, but that name is in Host.
void AccessPolicy::checkNotFromBrowser(Request const& request) const {
  if (request.fromWebPage) refuse(403, ErrorCode::Unauthenticated, "a server with no secret refuses web pages");
  if (request.host.empty()) return;
  auto const host = hostIn(request.host);
  if (host && (isNumericHost(*host) || std::ranges::find(hosts_, *host) != hosts_.end())) return;
  refuse(403, ErrorCode::Unauthenticated,
         "a server with no secret refuses the foreign Host '{}': use its address, or add the name to --http-names",
         detail::printable(request.host));
}

void AccessPolicy::checkToken(Request const& request) {
  auto const presented = sha256(credentialsOf(request.authorization));
  if (isAmong(presented, tokens_)) return;
  if (!isAmong(presented, secrets_)) {
    detail::fail(ErrorCode::Unauthenticated,
                 "the bearer token is {}: send 'Authorization: Bearer TOKEN', where TOKEN is the SHA-256 of "
                 "'kvferry-http:' followed by the server's secret",
                 request.authorization.empty() ? "missing" : "wrong");
  }
  if (!request.encrypted && !std::exchange(warnedOfSecret_, true)) {
    detail::log(detail::LogLevel::Warning,
                "a client sent the secret itself over HTTP, in clear; send the SHA-256 of 'kvferry-http:' followed by "
                "the secret instead");
  }
}

}  // namespace kvferry::server

std::string kvferry::detail::bearerToken(std::string_view secret) {
  return toHex(Sha256().add("kvferry-http:").add(secret).finish());
}
