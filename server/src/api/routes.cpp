#include "api/routes.hpp"

#include "api/kv_stream.hpp"
#include "api/metrics.hpp"
#include "api/views.hpp"
#include "kvferry/detail/text.hpp"

namespace kvferry::server {
namespace {

using detail::fail;
using detail::printable;

constexpr Duration kLongestWait = std::chrono::hours(1);

/// How long a DELETE waits for cancelled copies to finish. The blocks come back when they do, in any case.
constexpr Duration kCancelWait = std::chrono::seconds(5);

std::string parameter(Call const& call, std::string const& name, char const* otherwise) {
  auto const found = call.query.find(name);
  return found != call.query.end() ? found->second : otherwise;
}

Tokens startTokenOf(Call const& call) {
  auto const text = parameter(call, "start_token", "0");
  auto const token = detail::toNumber<Tokens>(text);
  if (!token) fail(ErrorCode::InvalidArgument, "start_token '{}' is not a whole number", printable(text));
  return *token;
}

/// Its token count is 0 if the body gives none.
Service::NewSequence newSequenceOf(Fields const& fields) {
  Service::NewSequence request;
  request.ids = fields.tokenIds();
  auto const count = fields.count("num_tokens");
  request.tokens = count.value_or(request.ids.size());
  if (count == 0) fail(ErrorCode::InvalidArgument, "`num_tokens` must be at least 1");
  if (!request.ids.empty() && request.tokens != request.ids.size()) {
    fail(ErrorCode::InvalidArgument, "`num_tokens` is {}, and `tokens` has {}", request.tokens, request.ids.size());
  }
  request.options.salt = fields.text("salt").value_or("");
  request.options.crossTokens = fields.count("cross_tokens").value_or(0);
  request.options.inputKey = fields.text("input_key").value_or("");
  request.ttl = fields.duration("ttl");
  request.attachment = fields.text("attachment").value_or("");
  return request;
}

Ticket mergedTicketOf(Fields const& fields) {
  if (!fields.ticket()) fail(ErrorCode::InvalidArgument, "`tickets` is missing: give one from each context rank");
  return *fields.ticket();
}

Ticket ticketFor(std::string const& transfer, Tokens tokens, std::vector<Descriptor> const& descriptors) {
  if (tokens == 0) fail(ErrorCode::InvalidArgument, "a ticket needs the request's length: give `num_tokens`");
  std::vector<Ticket> tickets;
  for (auto const& descriptor : descriptors) tickets.push_back({transfer, tokens, {descriptor}});
  // Reading it back holds the id to the rules for any ticket.
  return Ticket::parse(Ticket::merge(tickets).toString());
}

/// A request that must say how many tokens it has.
Service::NewSequence sizedSequenceOf(Fields const& fields) {
  auto request = newSequenceOf(fields);
  if (request.tokens == 0) fail(ErrorCode::InvalidArgument, "give `tokens` or `num_tokens`");
  return request;
}

Answer allocate(Call const& call, Fields const& fields) {
  return {.blockWork = call.service.allocate(sizedSequenceOf(fields))};
}

Answer append(Call const& call, Fields const& fields) {
  auto added = sizedSequenceOf(fields);
  return {.blockWork = call.service.append(call.service.find(call.id), added.tokens, std::move(added.ids))};
}

Answer truncateSequence(Call const& call, Fields const& fields) {
  auto const tokens = fields.count("num_tokens").value_or(0);
  if (tokens == 0) fail(ErrorCode::InvalidArgument, "give the `num_tokens` to keep, which is at least 1");
  return {.blockWork = call.service.truncate(call.service.find(call.id), tokens)};
}

Answer forkSequence(Call const& call, Fields const& fields) {
  return {.blockWork = call.service.fork(call.service.find(call.id), newSequenceOf(fields))};
}

Answer lookup(Call const& call, Fields const& fields) {
  auto request = newSequenceOf(fields);
  if (request.ids.empty()) fail(ErrorCode::InvalidArgument, "give the `tokens` to look up");
  request.ids.resize(std::min<Tokens>(request.ids.size(), kMaxLookupTokens));
  auto const timeout = fields.duration("timeout").value_or(LookupOptions().timeout);
  if (timeout > kLongestWait) fail(ErrorCode::InvalidArgument, "`timeout` is at most {}", formatDuration(kLongestWait));
  call.service.lookup({{std::move(request.ids), request.options.salt, request.options.inputKey},
                       fields.descriptors(),
                       fields.flag("only_longer"),
                       timeout},
                      [exchange = call.exchange](Lookup const& found) { exchange->respond(describeLookup(found)); });
  return {.respondsLater = true};
}

Answer fetch(Call const& call, Fields const& fields) {
  auto request = newSequenceOf(fields);
  auto const& descriptors = fields.descriptors();
  auto const transfer = fields.identifier("transfer");
  if (descriptors && (!transfer || fields.ticket())) {
    fail(ErrorCode::InvalidArgument, "give either `tickets`, or `descriptors` and `transfer`");
  }
  auto const ticket = descriptors ? ticketFor(*transfer, request.tokens, *descriptors) : mergedTicketOf(fields);
  if (transfer && *transfer != ticket.id) {
    fail(ErrorCode::Mismatch, "`transfer` is '{}', and the tickets are for '{}'", printable(*transfer), ticket.id);
  }
  // It may be given the tokens that were looked up.
  if (isPrefixTicket(ticket) && request.ids.size() > ticket.tokens) request.ids.resize(request.tokens = ticket.tokens);
  if (request.tokens != 0 && request.tokens != ticket.tokens) {
    fail(ErrorCode::Mismatch, "the request has {} tokens, and the tickets are for {}", request.tokens, ticket.tokens);
  }
  request.tokens = ticket.tokens;
  request.options.forFetch = true;
  return {.blockWork =
              call.service.fetch(ticket, std::move(request),
                                 {.timeout = fields.duration("timeout"), .prefetch = fields.flag("prefetch")})};
}

Answer offer(Call const& call, Fields const& fields) {
  Client::OfferOptions const request{.transfer = fields.identifier("transfer").value_or(""),
                                     .lease = fields.duration("lease"),
                                     .payload = fields.payload("payload").value_or(""),
                                     .streaming = fields.flag("streaming"),
                                     .deleteWhenDone = fields.flag("delete_when_done"),
                                     .hold = fields.flag("hold")};
  return {.ticket = call.service.offer(call.service.find(call.id), request)};
}

Answer markReady(Call const& call, Fields const& fields) {
  auto const entry = call.service.find(call.id);
  call.service.markReady(entry, {fields.range("layers"), fields.count("num_tokens"), fields.payload("payload")});
  return {entry};
}

Answer buildTicket(Call const& call, Fields const& fields) {
  auto const own = call.service.transceiver().descriptor();
  return {.ticket = ticketFor(fields.identifier("transfer").value_or(newTransferId()),
                              fields.count("num_tokens").value_or(0), fields.descriptors().value_or(std::vector{own}))};
}

Answer renew(Call const& call, Fields const& fields) {
  auto const ticket = mergedTicketOf(fields);
  call.service.renew(ticket);
  return {.ticket = ticket};
}

Answer release(Call const& call, Fields const& fields) {
  auto const ticket = mergedTicketOf(fields);
  call.service.release(ticket);
  return {.ticket = ticket};
}

void getSequence(Call const& call) {
  auto const wait = parseDuration(parameter(call, "wait", "0"));
  if (wait > kLongestWait) fail(ErrorCode::InvalidArgument, "wait is at most {}", formatDuration(kLongestWait));
  auto const until = parameter(call, "until", "ready");
  if (until != "ready" && until != "offer_ended")
    fail(ErrorCode::InvalidArgument, "until must be ready or offer_ended");

  auto const entry = call.service.find(call.id);
  auto const satisfied = [forOffers = until == "offer_ended"](Entry const& now) {
    return forOffers ? !now.offered() : now.state == SequenceState::Ready || now.state == SequenceState::Failed;
  };
  auto const answerNow = call.service.wait(entry, wait, satisfied, [exchange = call.exchange, entry] {
    exchange->respond(entry->deleted ? describeError(Error(ErrorCode::NotFound, "the sequence was deleted"))
                                     : describeSequence(*entry));
  });
  if (answerNow) call.exchange->onHangUp(answerNow);
}

void deleteSequence(Call const& call) {
  auto const entry = call.service.remove(call.id);
  if (!entry) return call.exchange->respond(describeDeletion(false));
  call.service.wait(
      entry, kCancelWait, [](Entry const& now) { return !now.transferring(); },
      [exchange = call.exchange] { exchange->respond(describeDeletion(true)); });
}

std::shared_ptr<KvStream> streamOf(Call const& call) {
  return std::make_shared<KvStream>(call.service, call.copier, call.exchange, call.service.find(call.id));
}

void putKv(Call const& call) { streamOf(call)->upload(startTokenOf(call)); }
void getKv(Call const& call) { streamOf(call)->download(startTokenOf(call)); }

/// The attachment ends when the last continuation that owns it is gone, whichever way the connection ends.
void attach(Call const& call) {
  call.exchange->readBody(kSmallBodyBytes, [call](std::string_view body) {
    Fields const none(body, {});
    auto const& pool = call.service.poolReference();
    auto const attachment = call.service.attach([exchange = call.exchange] { exchange->endPieces(); });
    auto const line = std::make_shared<std::string>(describeAttachment(*attachment, pool).body);
    call.exchange->respondInPieces("application/x-ndjson", std::nullopt, [exchange = call.exchange, attachment, line] {
      exchange->writePiece(std::as_bytes(std::span(*line)),
                           [exchange, attachment, line] { exchange->onHangUp([attachment] {}); });
    });
  });
}

void getHolders(Call const& call) {
  auto const tables = parameter(call, "block_tables", "false");
  if (tables != "true" && tables != "false") fail(ErrorCode::InvalidArgument, "block_tables must be true or false");
  call.exchange->respond(describeHolders(call.service, tables == "true"));
}

void getStatus(Call const& call) { call.exchange->respond(describeStatus(call.service)); }
void getMetrics(Call const& call) { call.exchange->respond(describeMetrics(call.service)); }

void getTrace(Call const& call) {
  if (call.service.options().transceiver.traceEvents == 0) {
    fail(ErrorCode::NotFound, "this server keeps no trace: start it with --trace-events N");
  }
  call.exchange->respond(describeTrace(call.service.transceiver().takeTrace()));
}

void getHealth(Call const& call) {
  call.service.requireHealthy();
  call.exchange->respond({.body = "ok\n", .contentType = "text/plain"});
}

void getReadiness(Call const& call) {
  call.service.requireOpen();
  getHealth(call);
}

}  // namespace

std::vector<HttpRoute> const& routeTable() {
  static std::vector<HttpRoute> const table{
      {{"POST", "/v1/sequences", {"tokens", "num_tokens", "salt", "cross_tokens", "input_key", "ttl", "attachment"}},
       allocate},
      {{"GET", "/v1/sequences/{id}", {}, {"wait", "until"}}, nullptr, getSequence},
      {{"DELETE", "/v1/sequences/{id}"}, nullptr, deleteSequence},
      {{"PUT", "/v1/sequences/{id}/kv", {}, {"start_token"}}, nullptr, putKv},
      {{"GET", "/v1/sequences/{id}/kv", {}, {"start_token"}}, nullptr, getKv},
      {{"POST", "/v1/sequences/{id}/append", {"tokens", "num_tokens"}}, append},
      {{"POST", "/v1/sequences/{id}/truncate", {"num_tokens"}}, truncateSequence},
      {{"POST", "/v1/sequences/{id}/fork", {"ttl", "attachment"}}, forkSequence},
      {{"POST", "/v1/sequences/{id}/ready", {"layers", "num_tokens", "payload"}}, markReady},
      {{"POST", "/v1/sequences/{id}/offer", {"transfer", "lease", "payload", "streaming", "delete_when_done", "hold"}},
       offer},
      {{"POST",
        "/v1/fetches",
        {"tickets", "descriptors", "transfer", "tokens", "num_tokens", "timeout", "salt", "cross_tokens", "input_key",
         "ttl", "attachment", "prefetch"}},
       fetch},
      {{"POST", "/v1/lookups", {"tokens", "salt", "input_key", "descriptors", "only_longer", "timeout"}}, lookup},
      {{"POST", "/v1/tickets", {"descriptors", "transfer", "num_tokens"}}, buildTicket},
      {{"POST", "/v1/tickets/renew", {"tickets"}}, renew},
      {{"POST", "/v1/tickets/release", {"tickets"}}, release},
      {{"POST", "/v1/attachments"}, nullptr, attach},
      {{"GET", "/v1/holders", {}, {"block_tables"}}, nullptr, getHolders},
      {{"GET", "/v1/status"}, nullptr, getStatus},
      {{"GET", "/v1/trace"}, nullptr, getTrace},
      {{"GET", "/metrics"}, nullptr, getMetrics},
      {.shape = {"GET", "/healthz"}, .handle = getHealth, .probe = true},
      {.shape = {"GET", "/readyz"}, .handle = getReadiness, .probe = true},
  };
  return table;
}

}  // namespace kvferry::server
