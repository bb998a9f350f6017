// The part of Node that asks and answers look-ups.

#include <algorithm>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"
#include "runtime/node.hpp"

namespace kvferry::detail::transceiver {
namespace {

/// Adds what this rank's fetch of a hit would move, and how long that would take.
void estimate(Layout const& layout, std::map<Rank, double> const& bytesPerSecond, Lookup& hit) {
  Blocks const blocks{hit.tokens, std::vector<BlockTable>(layout.groups.size())};
  std::chrono::duration<double> slowest{};
  bool isKnown = true;
  for (auto const& source :
       FetchPlan::of(layout, *hit.ticket, blocks, std::min(hit.cachedTokens, hit.tokens)).sources) {
    auto const bytes = bytesOf(layout.spec, source.boxes);
    hit.bytes += bytes;
    if (auto const rate = bytesPerSecond.find(source.sender.rank); rate != bytesPerSecond.end()) {
      slowest = std::max(slowest, std::chrono::duration<double>(static_cast<double>(bytes) / rate->second));
    } else if (bytes != 0) {
      isKnown = false;
    }
  }
  if (isKnown) hit.expected = std::chrono::duration_cast<Duration>(slowest);
}

/// Tells the caller how a look-up ended. If the machine stops first and lets go of it, that is a miss.
class LookupReply {
 public:
  LookupReply(Runtime& runtime, std::shared_ptr<Layout const> layout, Tokens cachedTokens,
              std::function<void(Lookup)> onEnd)
      : runtime_(runtime), layout_(std::move(layout)), cachedTokens_(cachedTokens), onEnd_(std::move(onEnd)) {}
  LookupReply(LookupReply const&) = delete;

  ~LookupReply() {
    try {
      if (onEnd_) send({.reason = "the transceiver has stopped"});
    } catch (std::bad_alloc const&) {
      log(LogLevel::Error, "there is no memory to end a look-up");
    }
  }

  void send(LookupResult result) {
    runtime_.callBack([layout = layout_, cachedTokens = cachedTokens_, onEnd = std::exchange(onEnd_, nullptr),
                       result = std::move(result)] {
      Lookup found{.tokens = result.ticket.tokens, .reason = result.reason, .cachedTokens = cachedTokens};
      if (found.tokens != 0) {
        found.ticket = result.ticket;
        estimate(*layout, result.bytesPerSecond, found);
      }
      try {
        onEnd(std::move(found));
      } catch (...) {
        log(LogLevel::Error, "the caller's function for a look-up threw");
      }
    });
  }

 private:
  Runtime& runtime_;
  std::shared_ptr<Layout const> layout_;
  Tokens cachedTokens_;
  std::function<void(Lookup)> onEnd_;
};

}  // namespace

void Node::lookup(std::span<TokenId const> tokens, std::vector<Descriptor> ranks, LookupOptions const& options,
                  std::function<void(Lookup)> onEnd) {
  table().requireOpen();
  tokens = tokens.first(std::min<std::size_t>(tokens.size(), kMaxLookupTokens));
  if (tokens.empty() || ranks.empty() || !onEnd || options.timeout <= Duration::zero()) {
    fail(ErrorCode::InvalidArgument, "a look-up needs tokens, ranks to ask, a positive timeout and someone to tell");
  }
  if (options.salt.size() > kMaxSaltBytes || options.inputKey.size() > kMaxSaltBytes) {
    fail(ErrorCode::InvalidArgument, "a look-up's salt and input key have at most {} bytes each", kMaxSaltBytes);
  }
  auto ticket =
      Ticket::merge({{Ticket{std::string(wire::kPrefixIdStart) + newTransferId(), tokens.size(), std::move(ranks)}}});
  if (ticket.ranks.front().topology.cp == 1) planOf(ticket);  // Throws for ranks that could not serve a fetch.

  LookupRequest request{.question = {ticket.id, {}, {tokens.begin(), tokens.end()}, options.salt, options.inputKey},
                        .ranks = std::move(ticket.ranks),
                        .minTokens = options.minTokens,
                        .deadline = deadlineAfter(Clock::now(), options.timeout)};
  request.onEnd = std::bind_front(
      &LookupReply::send, std::make_shared<LookupReply>(runtime_, layout_, options.cachedTokens, std::move(onEnd)));
  runtime_.post([request = std::move(request)](Machine& machine) mutable { machine.lookup(std::move(request)); });
}

void Node::servePrefixes(PrefixSource source) {
  if (!source || layout_->topology.cp != 1) return runtime().servePrefixes({});
  runtime().servePrefixes([this, source = std::move(source)](wire::Find const& lookup) -> std::optional<OfferRequest> {
    try {
      table_->requireOpen();
      if (auto prefix = source(lookup.tokens, lookup.salt, lookup.inputKey)) return offerOf(lookup, std::move(*prefix));
    } catch (Error const& error) {
      bool const isUsual = error.code() == ErrorCode::Closed || error.code() == ErrorCode::Busy;
      log(isUsual ? LogLevel::Debug : LogLevel::Warning, "a look-up is answered as a miss: {}", error.what());
    } catch (...) {
      log(LogLevel::Error, "the caller's source of prefixes threw");
    }
    return std::nullopt;
  });
}

/// The fetch is compared with these blocks' digest, so a source that gave other tokens fails it.
OfferRequest Node::offerOf(wire::Find const& lookup, CachedPrefix prefix) {
  auto& blocks = prefix.blocks;
  if (blocks.tokens == 0 || blocks.tokens > lookup.tokens.size() || blocks.salt != lookup.salt ||
      blocks.inputKey != lookup.inputKey || !blocks.tokenDigest || (blocks.pin && !blocks.pin->mayVouch())) {
    fail(ErrorCode::InvalidArgument,
         "a prefix must have some of the tokens that were asked for, their digest, and the same salt and input key");
  }
  checkRequest(blocks);
  checkBoxes(*layout_, blocks, heldBoxes(*layout_, blocks));
  OfferRequest request{.lease = lease_, .first = {layers_, blocks.tokens, runtime_.capture(prefix.after)}};
  Ticket ticket{lookup.id, blocks.tokens, {runtime_.descriptor()}};
  auto const state = newTransfer(TransferKind::Offer, std::move(ticket), std::move(blocks), {});
  state->isPrefix = true;
  request.access = state->access;
  table_->admit(state);
  return request;
}

}  // namespace kvferry::detail::transceiver
