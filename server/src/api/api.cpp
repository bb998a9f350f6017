#include "api/api.hpp"

#include <openssl/crypto.h>
#include <strings.h>

#include "api/views.hpp"
#include "kvferry/detail/log.hpp"

namespace kvferry::server {
namespace {

using detail::fail;
using detail::printable;

constexpr std::size_t kLongestKey = 256;

/// An answer counts once, and once more for each rank on its ticket.
constexpr std::size_t kRememberedWeight = 131072;

std::size_t weightOf(Ticket const& ticket) { return 1 + ticket.ranks.size(); }

/// What "{id}" stands for, if `path` fits `pattern`.
std::optional<std::string> match(std::string_view pattern, std::string_view path) {
  constexpr std::string_view kId = "{id}";
  auto const place = pattern.find(kId);
  if (place == std::string_view::npos) return pattern == path ? std::optional<std::string>("") : std::nullopt;
  if (!path.starts_with(pattern.substr(0, place))) return std::nullopt;
  path.remove_prefix(place);
  auto const id = path.substr(0, path.find('/'));
  if (id.empty() || path.substr(id.size()) != pattern.substr(place + kId.size())) return std::nullopt;
  return percentDecode(id);
}

std::map<std::string, std::string> parseQuery(std::string_view query, std::span<std::string_view const> known) {
  std::map<std::string, std::string> parameters;
  while (!query.empty()) {
    auto const item = query.substr(0, query.find('&'));
    query.remove_prefix(std::min(item.size() + 1, query.size()));
    if (item.empty()) continue;
    auto const name = item.substr(0, item.find('='));
    requireKnown("query parameter", name, known);
    parameters[std::string(name)] = percentDecode(item.substr(std::min(name.size() + 1, item.size())));
  }
  return parameters;
}

Response describeNoRoute(Request const& request, std::string_view path) {
  std::string allowed;
  for (auto const& route : routeTable()) {
    if (match(route.shape.path, path)) allowed += fmt::format("{}{}", allowed.empty() ? "" : ", ", route.shape.method);
  }
  if (allowed.empty()) fail(ErrorCode::NotFound, "there is no route {}", printable(path));
  auto response = describeError(HttpError(405, detail::makeError(ErrorCode::InvalidArgument, "{} takes {}, not {}",
                                                                 printable(path), allowed, printable(request.method))));
  response.headers.emplace_back("Allow", allowed);
  return response;
}

/// Comparing digests, and all of them, takes the same time whatever was presented.
bool isAmong(Digest const& presented, std::vector<Digest> const& valid) {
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

Api::Api(Service& service, PieceCopier& copier) : service_(service), copier_(copier) {
  for (auto const& secret : service.options().transceiver.secrets) {
    tokens_.push_back(sha256(detail::bearerToken(secret)));
    secrets_.push_back(sha256(secret));
  }
}

void Api::handle(ExchangePtr const& exchange) {
  auto const& request = exchange->request();
  std::string_view const target = request.target;
  auto const path = target.substr(0, target.find('?'));
  auto const& table = routeTable();
  auto const route = std::ranges::find_if(
      table, [&](auto const& each) { return each.shape.method == request.method && match(each.shape.path, path); });

  if (route != table.end() && route->probe) return route->handle({service_, copier_, exchange});
  authorise(request);
  if (request.overLimit) {
    refuse(503, ErrorCode::Busy, "{} requests are in flight, which is the limit", service_.options().maxRequests);
  }
  if (route == table.end()) return exchange->respond(describeNoRoute(request, path));
  if (request.idempotencyKey.size() > kLongestKey)
    fail(ErrorCode::InvalidArgument, "Idempotency-Key is longer than {} bytes", kLongestKey);

  Call const call{service_, copier_, exchange, *match(route->shape.path, path),
                  parseQuery(target.substr(std::min(path.size() + 1, target.size())), route->shape.query)};
  if (route->handle != nullptr) return route->handle(call);
  exchange->readBody([this, route, call](std::string_view body) { call.exchange->respond(post(*route, call, body)); });
}

void Api::authorise(Request const& request) {
  if (tokens_.empty()) {
    // Loopback keeps other hosts out, but not a page that is open in a browser on this one.
    if (request.fromWebPage) refuse(403, ErrorCode::Unauthenticated, "a server with no secret refuses web pages");
    return;
  }
  auto const presented = sha256(credentialsOf(request.authorization));
  if (isAmong(presented, tokens_)) return;
  if (!isAmong(presented, secrets_)) {
    fail(ErrorCode::Unauthenticated,
         "the bearer token is {}: send 'Authorization: Bearer TOKEN', where TOKEN is the SHA-256 of 'kvferry-http:' "
         "followed by the server's secret",
         request.authorization.empty() ? "missing" : "wrong");
  }
  if (!std::exchange(warnedOfSecret_, true)) {
    detail::log(detail::LogLevel::Warning,
                "a client sent the secret itself over HTTP, in clear; send the SHA-256 of 'kvferry-http:' followed by "
                "the secret instead");
  }
}

Response Api::post(HttpRoute const& route, Call const& call, std::string_view body) {
  auto const& request = call.exchange->request();
  auto const& key = request.idempotencyKey;
  auto const digest = key.empty() ? Digest() : sha256(fmt::format("{} {}", request.target, body));
  if (auto const found = remembered_.find(key); found != remembered_.end()) {
    if (found->second.request != digest) {
      refuse(422, ErrorCode::DuplicateId, "Idempotency-Key '{}' was used for another request", printable(key));
    }
    // A sequence is described as it is now, since old block tables may name another's blocks.
    auto const& earlier = found->second;
    return earlier.sequence.empty() ? describeTicket(earlier.ticket)
                                    : describeSequence(*service_.find(earlier.sequence));
  }

  auto const answer = route.post(call, Fields(body, route.shape.fields));
  if (!key.empty()) remember(key, {digest, answer.entry ? answer.entry->id : "", answer.ticket});
  return answer.entry ? describeSequence(*answer.entry) : describeTicket(answer.ticket);
}

void Api::remember(std::string const& key, Remembered answer) {
  rememberedWeight_ += weightOf(answer.ticket);
  remembered_.emplace(key, std::move(answer));
  keysByAge_.push_back(key);
  while (rememberedWeight_ > kRememberedWeight) {
    rememberedWeight_ -= weightOf(remembered_.extract(keysByAge_.front()).mapped().ticket);
    keysByAge_.pop_front();
  }
}

}  // namespace kvferry::server
