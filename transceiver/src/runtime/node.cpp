#include "runtime/node.hpp"

#include <unistd.h>

#include <future>
#include <thread>

#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"
#include "runtime/abandon.hpp"
#include "ticket_checks.hpp"

namespace kvferry::detail {
namespace {

std::shared_ptr<Layout const> checked(Layout layout) {
  layout.validate();
  cuda::require(layout.memory);
  return std::make_shared<Layout const>(std::move(layout));
}

void checkPayload(std::string const& payload) {
  if (payload.size() > kMaxPayloadBytes) {
    fail(ErrorCode::InvalidArgument, "a payload has at most {} bytes, not {}", kMaxPayloadBytes, payload.size());
  }
}

Duration positive(std::string_view what, Duration duration) {
  if (duration <= Duration::zero())
    fail(ErrorCode::InvalidArgument, "a {} must be positive, not {}", what, formatDuration(duration));
  return duration;
}

}  // namespace

Node::Node(Layout layout, TransceiverOptions const& options)
    : process_(::getpid()),
      layout_(checked(std::move(layout))),
      layers_(Shard::of(layout_->spec, layout_->topology, layout_->rank).layers),
      lease_(options.lease),
      timeout_(options.timeout),
      ledger_(std::make_shared<Ledger>(*layout_, options.maxTransfers,
                                       Tuning::choose(layout_->spec, layout_->memory, options, false).directSpin / 4)),
      engine_(layout_, options, *ledger_) {}

Engine& Node::engine() {
  if (::getpid() != process_) fail(ErrorCode::Closed, "a transceiver cannot be used in the child of a fork");
  return engine_;
}

Ledger& Node::ledger() {
  engine();
  return *ledger_;
}

void Node::checkRequest(Blocks const& blocks) const {
  if (blocks.tables.size() != layout_->groups.size()) {
    fail(ErrorCode::InvalidArgument, "there are {} block tables, and the model's cache has {} groups",
         blocks.tables.size(), layout_->groups.size());
  }
  if (blocks.salt.size() > kMaxSaltBytes) {
    fail(ErrorCode::InvalidArgument, "a salt has at most {} bytes, not {}", kMaxSaltBytes, blocks.salt.size());
  }
}

std::shared_ptr<TransferState> Node::newTransfer(TransferKind kind, Ticket ticket, Blocks blocks) {
  auto state = std::make_shared<TransferState>();
  state->ledger = ledger_;
  state->node = weak_from_this();
  state->layers = layers_;
  state->pin = std::move(blocks.pin);
  state->access = std::make_shared<BlockAccess>(ticket.id, kind, std::move(blocks), Clock::now());
  state->ticket = std::move(ticket);
  return state;
}

std::shared_ptr<TransferState> Node::offer(std::string id, Blocks blocks, OfferOptions options) {
  Ticket ticket{std::move(id), blocks.tokens, {engine().descriptor()}};
  check(ticket);
  if (layout_->topology.cp != 1) {
    fail(ErrorCode::Unsupported, "a rank of {} cannot offer: CP is for the generation side only",
         layout_->topology.toString());
  }
  checkRequest(blocks);
  checkBoxes(*layout_, blocks, heldBoxes(*layout_, blocks));
  checkPayload(options.payload);

  OfferRequest request{
      .lease = positive("lease", options.lease.value_or(lease_)),
      .payload = std::move(options.payload),
      .first = {layers_, options.streaming ? 0 : blocks.tokens, Gate::capture(options.after, layout_->memory)}};
  auto state = newTransfer(TransferKind::Offer, std::move(ticket), std::move(blocks));
  state->streaming = options.streaming;
  request.access = state->access;
  ledger_->admit(state);
  engine_.offer(std::move(request));
  return state;
}

std::shared_ptr<TransferState> Node::fetch(Ticket ticket, Blocks blocks, FetchOptions const& options) {
  engine();
  check(ticket);
  checkRequest(blocks);
  if (blocks.tokens != ticket.tokens) {
    fail(ErrorCode::Mismatch, "the ticket for '{}' has {} tokens, and the blocks are for {}", ticket.id, ticket.tokens,
         blocks.tokens);
  }
  auto const skip = std::max(options.skipTokens, blocks.cachedTokens);
  if (skip > blocks.tokens) fail(ErrorCode::InvalidArgument, "cannot skip {} tokens of {}", skip, blocks.tokens);

  FetchRequest request{.itinerary = Itinerary::of(*layout_, ticket, blocks, skip),
                       .timeout = positive("timeout", options.timeout.value_or(timeout_))};
  Bytes wanted = 0;
  for (auto const& stop : request.itinerary.sources) {
    checkBoxes(*layout_, blocks, stop.boxes);
    wanted += bytesOf(layout_->spec, stop.boxes);
  }
  if (skip != 0) request.skippedBytes = bytesOf(layout_->spec, heldBoxes(*layout_, blocks)) - wanted;
  request.gate = Gate::capture(options.after, layout_->memory);

  auto state = newTransfer(TransferKind::Fetch, std::move(ticket), std::move(blocks));
  state->leavesGap = skip > state->access->blocks.cachedTokens;
  state->written = BlockClaims::writtenBy(*layout_, state->access->blocks, request.itinerary);
  request.access = state->access;
  ledger_->admit(state);
  engine_.post([request = std::move(request)](Machine& machine) mutable { machine.fetch(std::move(request)); });
  return state;
}

void Node::markReady(TransferState const& offer, ReadyOptions options) {
  auto const total = offer.ticket.tokens;
  Mark mark{options.layers.value_or(layers_), options.tokens.value_or(total)};
  if (mark.layers.begin > mark.layers.end || mark.layers.end > layout_->spec.layers) {
    fail(ErrorCode::InvalidArgument, "layers {} to {} are not among the model's {}", mark.layers.begin, mark.layers.end,
         layout_->spec.layers);
  }
  if (mark.tokens > total) fail(ErrorCode::InvalidArgument, "cannot mark {} tokens of {} as ready", mark.tokens, total);
  if (options.payload) checkPayload(*options.payload);
  if (offer.ended) return;
  mark.gate = Gate::capture(options.after, layout_->memory);
  engine().post([access = offer.access, mark = std::move(mark), payload = std::move(options.payload)](
                    Machine& machine) mutable { machine.markReady(*access, std::move(mark), std::move(payload)); });
}

Itinerary Node::itineraryOf(Ticket const& ticket) const {
  check(ticket);
  // The ranks do not depend on the tables, so any Cross input's length will do.
  Blocks const blocks{ticket.tokens, std::vector(layout_->groups.size(), BlockTable{.tokens = 1})};
  return Itinerary::of(*layout_, ticket, blocks, 0);
}

bool Node::drain(Duration timeout) {
  auto const deadline = deadlineAfter(Clock::now(), timeout);
  ledger().refuseNew();
  engine_.post([](Machine& machine) { machine.drain(); });
  if (!ledger_->waitUntilIdle(timeout)) return false;
  // Without its release, an offer would hold its blocks until its lease ends.
  for (; engine_.hasUnsentNotes(); std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    if (Clock::now() >= deadline) return false;
  }
  return true;
}

void Node::close() noexcept {
  if (::getpid() != process_) {
    abandon(shared_from_this());
    return;
  }
  std::call_once(closed_, [&] {
    ledger_->refuseNew();
    auto const closing = std::make_shared<std::promise<void>>();
    engine_.post([closing](Machine& machine) {
      machine.close();
      closing->set_value();
    });
    closing->get_future().wait();
    // This is bounded: the machine gives up on a copy that does not finish.
    ledger_->waitUntilIdle(Duration::max());
    if (ledger_->hasLostBlocks()) {
      engine_.stopListening();
      abandon(shared_from_this());
    } else {
      engine_.shutDown();
    }
  });
}

}  // namespace kvferry::detail
