#include "kvferry/client.hpp"

#include <boost/url/encode.hpp>
#include <boost/url/parse.hpp>
#include <boost/url/rfc/unreserved_chars.hpp>
#include <nlohmann/json.hpp>

#include "client/attachment.hpp"
#include "client/channel.hpp"
#include "kvferry/detail/base64.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/pool_layout.hpp"

namespace kvferry {
namespace {

using detail::fail;
using nlohmann::json;
using server::HttpConnection;

constexpr Duration kLongestWait = std::chrono::hours(1);

std::string toText(Duration duration) {
  return fmt::format("{:.6f}s", std::chrono::duration<double>(duration).count());
}

Duration durationOf(json const& seconds) {
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(seconds.get<double>()));
}

/// A code that only a newer server knows keeps its remedy, and its name goes into the message.
Error errorOf(json const& error) {
  auto const name = error.at("code").get<std::string>();
  auto const message = error.at("message").get<std::string>();
  if (auto const known = parseErrorCode(name)) return {*known, message};
  auto code = ErrorCode::Protocol;
  for (auto const standIn : {ErrorCode::Busy, ErrorCode::Unsupported, ErrorCode::DeviceFault}) {
    if (toString(remedyFor(standIn)) == error.value("remedy", "")) code = standIn;
  }
  return detail::makeError(code, "{}: {}", detail::printable(name), message);
}

/// A path or link that only a newer server knows must not hide the outcome.
template <class Value>
Value parseOr(Value (*parse)(std::string_view), json const& name, Value unknown) {
  try {
    return parse(name.get<std::string>());
  } catch (Error const&) {
    return unknown;
  }
}

std::optional<Outcome> outcomeOf(json const& sequence, TransferKind kind) {
  auto const found = sequence.find(toString(kind));
  if (found == sequence.end() || found->at("state") == "active") return std::nullopt;
  auto const& object = *found;
  return Outcome{
      .id = object.at("transfer"),
      .kind = kind,
      .error = object.contains("error") ? std::optional(errorOf(object["error"])) : std::nullopt,
      .route = {parseOr(parsePath, object.at("path"), Path::Auto), parseOr(parseLink, object.at("link"), Link::None),
                object.at("reason"), object.value("encrypted", false)},
      .bytes = object.at("bytes"),
      .skippedBytes = object.at("skipped_bytes"),
      .payload = detail::fromBase64(object.value("payload", "")).value_or(""),
      .waiting = durationOf(object.at("waiting_seconds")),
      .elapsed = durationOf(object.at("elapsed_seconds")),
      .vouched = object.value("vouched", false),
      .wireBytes = object.value("wire_bytes", object.at("bytes").get<Bytes>())};
}

SequenceState stateOf(std::string const& name) {
  for (auto const state :
       {SequenceState::Allocated, SequenceState::Receiving, SequenceState::Ready, SequenceState::Failed}) {
    if (toString(state) == name) return state;
  }
  fail(ErrorCode::Protocol, "the server gave the unknown state '{}'", detail::printable(name));
}

SequenceInfo sequenceOf(json const& object) {
  SequenceInfo info{.id = object.at("id"),
                    .state = stateOf(object.at("state")),
                    .tokens = object.at("num_tokens"),
                    .cachedTokens = object.at("cached_tokens"),
                    .kvBytes = object.at("kv_bytes"),
                    .fetch = outcomeOf(object, TransferKind::Fetch),
                    .offer = outcomeOf(object, TransferKind::Offer)};
  for (auto const& ids : object.at("block_tables")) {
    info.tables.push_back({.ids = ids.get<std::vector<BlockId>>(), .tokens = object.value("cross_tokens", Tokens{0})});
  }
  return info;
}

Lookup lookupOf(json const& object) {
  Lookup found{.tokens = object.at("num_tokens"),
               .reason = object.value("reason", ""),
               .cachedTokens = object.at("cached_tokens"),
               .bytes = object.at("bytes")};
  if (found.tokens != 0) found.ticket = Ticket::parse(object.at("ticket").get<std::string>());
  if (object.contains("expected_seconds")) found.expected = durationOf(object["expected_seconds"]);
  return found;
}

json bodyWith(Ticket const& ticket) { return {{"tickets", json::array({ticket.toString()})}}; }

std::string targetOf(std::string const& id, std::string_view rest = {}) {
  return fmt::format("/v1/sequences/{}{}", boost::urls::encode(id, boost::urls::unreserved_chars), rest);
}

std::string bytesTargetOf(std::string const& id, Tokens startToken) {
  return targetOf(id, startToken == 0 ? "/kv" : fmt::format("/kv?start_token={}", startToken));
}

}  // namespace

class Client::Impl {
 public:
  Impl(std::string_view url, ClientOptions const& options)
      : channel_(url, options),
        socketDir_(options.socketDir.empty() ? detail::variable("KVFERRY_SOCKET_DIR") : options.socketDir) {}

  std::string const& socketDir() const { return socketDir_; }

  /// Throws the server's error.
  server::ServerConnections::Result send(HttpConnection::Message message, Duration wait = {}) {
    auto result = channel_.send(std::move(message), wait);
    if (result.reply.status != 200)
      throw read(result.reply, [](json const& body) { return errorOf(body.at("error")); });
    return result;
  }

  HttpConnection::Reply post(std::string target, json const& body, Duration wait = {}) {
    std::string text;
    try {
      text = body.dump();
    } catch (json::exception const&) {
      fail(ErrorCode::InvalidArgument, "a salt, a key or an id for a server must be UTF-8");
    }
    return send({"POST", std::move(target), std::as_bytes(std::span(text))}, wait).reply;
  }

  template <class Convert>
  std::invoke_result_t<Convert, json const&> read(HttpConnection::Reply const& reply, Convert convert) const {
    try {
      return convert(json::parse(reply.text()));
    } catch (json::exception const&) {
      fail(ErrorCode::Protocol, "{} does not answer as a kvferry server: status {}, '{}'", channel_.server().toString(),
           reply.status, detail::printable(reply.text(), 80));
    }
  }

  SequenceInfo create(std::string target, json body, AllocateOptions const& options) {
    if (!options.salt.empty()) body["salt"] = options.salt;
    if (options.crossTokens > 0) body["cross_tokens"] = options.crossTokens;
    if (!options.inputKey.empty()) body["input_key"] = options.inputKey;
    if (options.ttl) body["ttl"] = toText(*options.ttl);
    // An attachment that the server ended is still named, and so refused: the caller would write to a stale mapping.
    if (std::scoped_lock const lock(mutex_); attachment_) body["attachment"] = attachment_->id();
    return read(post(std::move(target), body), sequenceOf);
  }

  SequenceInfo wait(std::string const& id, std::string_view until, Duration timeout) {
    timeout = std::clamp(timeout, Duration::zero(), kLongestWait);
    return read(send({"GET", targetOf(id, fmt::format("?wait={}&until={}", toText(timeout), until))}, timeout).reply,
                sequenceOf);
  }

  bool attached() const {
    std::scoped_lock const lock(mutex_);
    return attachment_ && attachment_->alive();
  }

  /// The old one ends outside the lock, since its onDetached may be calling this client.
  void replaceAttachment(std::unique_ptr<server::Attachment> attachment) {
    std::scoped_lock const lock(mutex_);
    attachment_.swap(attachment);
  }

  ~Impl() { replaceAttachment(nullptr); }

 private:
  server::ServerConnections channel_;
  std::string socketDir_;
  mutable std::mutex mutex_;
  std::unique_ptr<server::Attachment> attachment_;
};

Client::Client(std::string_view url, ClientOptions const& options) : impl_(std::make_unique<Impl>(url, options)) {}
Client::Client(Client&&) noexcept = default;
Client& Client::operator=(Client&&) noexcept = default;
Client::~Client() = default;

Layout Client::attach(std::function<void()> onDetached) {
  if (attached()) fail(ErrorCode::InvalidArgument, "this client is attached already");
  auto result = impl_->send({.method = "POST", .target = "/v1/attachments", .firstLineOnly = true});
  auto const [id, pool] = impl_->read(result.reply, [](json const& body) {
    return std::pair(body.at("id").get<std::string>(), body.at("pool").get<std::string>());
  });
  auto layout = detail::importLayout(pool, {.writable = true, .socketDir = impl_->socketDir()}).layout;
  impl_->replaceAttachment(
      std::make_unique<server::Attachment>(id, std::move(*result.connection), layout.owner, std::move(onDetached)));
  return layout;
}

bool Client::attached() const { return impl_->attached(); }

void Client::detach() noexcept { impl_->replaceAttachment(nullptr); }

SequenceInfo Client::allocate(std::span<TokenId const> tokens, AllocateOptions const& options) {
  return impl_->create("/v1/sequences", {{"tokens", std::vector(tokens.begin(), tokens.end())}}, options);
}

SequenceInfo Client::allocate(Tokens count, AllocateOptions const& options) {
  return impl_->create("/v1/sequences", {{"num_tokens", count}}, options);
}

SequenceInfo Client::append(std::string const& id, std::span<TokenId const> tokens) {
  return impl_->read(impl_->post(targetOf(id, "/append"), {{"tokens", std::vector(tokens.begin(), tokens.end())}}),
                     sequenceOf);
}

SequenceInfo Client::append(std::string const& id, Tokens count) {
  return impl_->read(impl_->post(targetOf(id, "/append"), {{"num_tokens", count}}), sequenceOf);
}

SequenceInfo Client::truncate(std::string const& id, Tokens tokens) {
  return impl_->read(impl_->post(targetOf(id, "/truncate"), {{"num_tokens", tokens}}), sequenceOf);
}

SequenceInfo Client::fork(std::string const& id, std::optional<Duration> ttl) {
  return impl_->create(targetOf(id, "/fork"), json::object(), {.ttl = ttl});
}

Lookup Client::lookup(std::span<TokenId const> tokens, LookupOptions const& options) {
  json body{{"tokens", std::vector(tokens.begin(), tokens.end())},
            {"salt", options.salt},
            {"input_key", options.inputKey},
            {"only_longer", options.onlyLonger}};
  for (auto const& rank : options.ranks) body["descriptors"].push_back(rank.toString());
  if (options.timeout) body["timeout"] = toText(*options.timeout);
  return impl_->read(impl_->post("/v1/lookups", body, std::min(options.timeout.value_or(Duration()), kLongestWait)),
                     lookupOf);
}

SequenceInfo Client::put(std::string const& id, std::span<std::byte const> bytes, Tokens startToken) {
  return impl_->read(impl_->send({"PUT", bytesTargetOf(id, startToken), bytes}).reply, sequenceOf);
}

std::vector<std::byte> Client::get(std::string const& id, Tokens startToken) {
  return impl_->send({"GET", bytesTargetOf(id, startToken)}).reply.body;
}

SequenceInfo Client::markReady(std::string const& id, ReadyOptions const& options) {
  auto body = json::object();
  if (options.layers) body["layers"] = {options.layers->begin, options.layers->end};
  if (options.tokens) body["num_tokens"] = *options.tokens;
  if (options.payload) body["payload"] = detail::toBase64(*options.payload);
  return impl_->read(impl_->post(targetOf(id, "/ready"), body), sequenceOf);
}

Ticket Client::offer(std::string const& id, OfferOptions const& options) {
  json body{{"streaming", options.streaming}, {"delete_when_done", options.deleteWhenDone}};
  if (!options.transfer.empty()) body["transfer"] = options.transfer;
  if (options.hold) body["hold"] = true;
  if (options.lease) body["lease"] = toText(*options.lease);
  if (!options.payload.empty()) body["payload"] = detail::toBase64(options.payload);
  return impl_->read(impl_->post(targetOf(id, "/offer"), body),
                     [](json const& reply) { return Ticket::parse(reply.at("ticket").get<std::string>()); });
}

SequenceInfo Client::fetch(Ticket const& ticket, FetchOptions const& options) {
  auto body = bodyWith(ticket);
  if (!options.tokens.empty()) body["tokens"] = options.tokens;
  if (options.timeout) body["timeout"] = toText(*options.timeout);
  if (options.prefetch) body["prefetch"] = true;
  return impl_->create("/v1/fetches", std::move(body), options.sequence);
}

SequenceInfo Client::wait(std::string const& id, Duration timeout) { return impl_->wait(id, "ready", timeout); }

SequenceInfo Client::waitForOffer(std::string const& id, Duration timeout) {
  return impl_->wait(id, "offer_ended", timeout);
}

void Client::remove(std::string const& id) { impl_->send({"DELETE", targetOf(id)}); }

void Client::renew(Ticket const& ticket) { impl_->post("/v1/tickets/renew", bodyWith(ticket)); }

void Client::release(Ticket const& ticket) { impl_->post("/v1/tickets/release", bodyWith(ticket)); }

Descriptor Client::descriptor() {
  return impl_->read(impl_->send({"GET", "/v1/status"}).reply,
                     [](json const& status) { return Descriptor::parse(status.at("descriptor").get<std::string>()); });
}

std::string Client::request(std::string_view method, std::string_view target, std::string_view body) {
  // The server may hold any answer for as long as the target's `wait` says.
  Duration wait{};
  if (auto const url = boost::urls::parse_origin_form(target)) {
    for (auto const parameter : url->encoded_params()) {
      if (parameter.key == "wait") wait = std::min(parseDuration(parameter.value.decode()), kLongestWait);
    }
  }
  return std::string(impl_->send({method, std::string(target), std::as_bytes(std::span(body))}, wait).reply.text());
}

}  // namespace kvferry
