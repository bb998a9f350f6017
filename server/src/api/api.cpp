#include "api/api.hpp"

#include <boost/url/parse.hpp>

#include "api/views.hpp"
#include "kvferry/detail/sha256.hpp"

namespace kvferry::server {
namespace {

using detail::fail;
using detail::printable;

constexpr std::size_t kLongestKey = 256;
constexpr Bytes kLargestJsonBody = 16_MiB;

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
  return boost::urls::pct_string_view(id.data(), id.size()).decode();
}

std::map<std::string, std::string> queryOf(boost::urls::url_view const& url, std::span<std::string_view const> known) {
  std::map<std::string, std::string> parameters;
  for (auto const parameter : url.encoded_params()) {
    if (parameter.key.empty() && !parameter.has_value) continue;
    auto const name = parameter.key.decode();
    requireKnown("query parameter", name, known);
    parameters[name] = parameter.value.decode();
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

}  // namespace

Api::Api(Reactor& reactor, Service& service, PieceCopier& copier)
    : service_(service),
      copier_(copier),
      access_(service.options()),
      worker_(reactor, "kvferry-json"),
      allocator_(reactor, "kvferry-blocks") {}

void Api::handle(ExchangePtr const& exchange) {
  auto const& request = exchange->request();
  // So that a client who has seen a transfer leave the list of holders also sees its outcome.
  service_.takeOutcomes();
  auto const url = boost::urls::parse_origin_form(request.target);
  if (!url) fail(ErrorCode::InvalidArgument, "'{}' is not a valid path: percent-encode it", printable(request.target));
  std::string const path(url->encoded_path());
  auto const& table = routeTable();
  auto const route = std::ranges::find_if(
      table, [&](auto const& each) { return each.shape.method == request.method && match(each.shape.path, path); });

  if (route != table.end() && route->probe) return route->handle({service_, copier_, exchange});
  access_.check(request);
  if (request.overLimit) {
    refuse(503, ErrorCode::Busy, "{} requests are in flight, which is the limit", service_.options().maxRequests);
  }
  if (route == table.end()) return exchange->respond(describeNoRoute(request, path));
  if (request.idempotencyKey.size() > kLongestKey)
    fail(ErrorCode::InvalidArgument, "Idempotency-Key is longer than {} bytes", kLongestKey);

  Call const call{service_, copier_, exchange, *match(route->shape.path, path), queryOf(*url, route->shape.query)};
  if (route->handle != nullptr) return route->handle(call);
  exchange->readBody(kLargestJsonBody, [this, route, call](std::string_view body) { parse(*route, call, body); });
}

void Api::parse(HttpRoute const& route, Call const& call, std::string_view body) {
  // The request and its body do not change until the response, so another thread may read them.
  auto const parsed = std::make_shared<ParsedBody>();
  auto const work = [parsed, body, &route, &request = call.exchange->request()] {
    if (!request.idempotencyKey.empty()) {
      parsed->digest = detail::Sha256().add(request.target).add(" ").add(body).finish();
    }
    parsed->fields.emplace(body, route.shape.fields);
  };
  auto const done = [this, parsed, &route, call](std::exception_ptr const& thrown) {
    call.exchange->guard([&] {
      if (thrown) std::rethrow_exception(thrown);
      post(route, call, *parsed);
    });
  };
  if (body.size() > kSmallBodyBytes) return worker_.add(body.size(), {work, done});
  work();
  done(nullptr);
}

void Api::post(HttpRoute const& route, Call const& call, ParsedBody const& body) {
  if (answerIfRepeated(call, body.digest)) return;
  auto const answer = route.post(call, *body.fields);
  if (answer.blockWork) return allocateFor(call, body.digest, *answer.blockWork);
  if (!answer.respondsLater) respond(call, body.digest, answer);
}

void Api::allocateFor(Call const& call, detail::Sha256::Value const& digest, Service::BlockWork const& pending) {
  auto const begin = [this, call, digest, pending] {
    bool begun = false;
    call.exchange->guard([&] {
      // A retry may have been answered meanwhile. From here on it cannot be, since it would wait in this line too.
      if (answerIfRepeated(call, digest)) return;
      pending.begin();
      begun = true;
    });
    return begun;
  };
  auto const done = [this, call, digest, pending](std::exception_ptr const& thrown) {
    call.exchange->guard([&] {
      pending.end();
      try {
        if (thrown) std::rethrow_exception(thrown);
      } catch (Error const& error) {
        service_.noteFailure(error);
        throw;
      }
      respond(call, digest, {pending.finish()});
    });
  };
  allocator_.add(pending.tokens, {pending.work, done, begin});
}

bool Api::answerIfRepeated(Call const& call, detail::Sha256::Value const& digest) {
  auto const& key = call.exchange->request().idempotencyKey;
  auto const found = remembered_.find(key);
  if (found == remembered_.end()) return false;
  auto const& earlier = found->second;
  if (earlier.request != digest) {
    refuse(422, ErrorCode::DuplicateId, "Idempotency-Key '{}' was used for another request", printable(key));
  }
  // A sequence is described as it is now, since old block tables may name another's blocks.
  call.exchange->respond(earlier.sequence.empty() ? describeTicket(earlier.ticket)
                                                  : describeSequence(*service_.find(earlier.sequence)));
  return true;
}

void Api::respond(Call const& call, detail::Sha256::Value const& digest, Answer const& answer) {
  auto const& key = call.exchange->request().idempotencyKey;
  if (!key.empty()) remember(key, {digest, answer.entry ? answer.entry->id : "", answer.ticket});
  call.exchange->respond(answer.entry ? describeSequence(*answer.entry) : describeTicket(answer.ticket));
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
