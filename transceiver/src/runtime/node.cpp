#include "runtime/node.hpp"

#include <unistd.h>

#include <algorithm>
#include <future>
#include <thread>

#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"
#include "runtime/abandon.hpp"
#include "ticket_checks.hpp"

namespace kvferry::detail::transceiver {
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

Node::Node(Layout layout, TransceiverOptions const& options, TransportFactory const& ownTransport)
    : process_(::getpid()),
      layout_(checked(std::move(layout))),
      layers_(Shard::of(layout_->spec, layout_->topology, layout_->rank).layers),
      lease_(options.lease),
      timeout_(options.timeout),
      table_(std::make_shared<TransferTable>(*layout_, options.maxTransfers)),
      runtime_(layout_, options, ownTransport, *table_) {}

Runtime& Node::runtime() {
  if (::getpid() != process_) fail(ErrorCode::Closed, "a transceiver cannot be used in the child of a fork");
  return runtime_;
}

TransferTable& Node::table() {
  runtime();
  return *table_;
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

std::shared_ptr<TransferState> Node::newTransfer(TransferKind kind, Ticket ticket, Blocks blocks, std::string tag) {
  auto state = std::make_shared<TransferState>();
  state->tag = std::move(tag);
  state->table = table_;
  state->node = weak_from_this();
  state->layers = layers_;
  state->pin = std::move(blocks.pin);
  state->access = std::make_shared<BlockAccess>(ticket.id, kind, std::move(blocks), Clock::now());
  state->ticket = std::move(ticket);
  return state;
}

std::shared_ptr<TransferState> Node::offer(std::string id, Blocks blocks, OfferOptions options) {
  Ticket ticket{std::move(id), blocks.tokens, {runtime().descriptor()}};
  check(ticket);
  if (layout_->topology.cp != 1) {
    fail(ErrorCode::Unsupported, "a rank of {} cannot offer: CP is for the generation side only",
         layout_->topology.toString());
  }
  checkRequest(blocks);
  checkPayload(options.payload);
  if (blocks.pin && !blocks.pin->mayVouch()) blocks.tokenDigest.reset();
  OfferRequest request{.lease = positive("lease", options.lease.value_or(lease_)),
                       .first = {layers_, options.streaming ? 0 : blocks.tokens, nullptr, std::move(options.payload)},
                       .held = options.hold};
  auto growing = options.streaming ? GrowingTables::start(*layout_, blocks) : std::nullopt;
  if (growing) {
    request.first.growth = growing->add({}, 0);
  } else {
    checkBoxes(*layout_, blocks, heldBoxes(*layout_, blocks));
  }
  request.first.gate = runtime_.capture(options.after);

  auto state = newTransfer(TransferKind::Offer, std::move(ticket), std::move(blocks), std::move(options.tag));
  state->streaming = options.streaming;
  if (growing) {
    Lock const lock(state->marking);
    state->growing = std::move(growing);
  }
  request.access = state->access;
  table_->admit(state);
  runtime_.offer(std::move(request));
  return state;
}

std::shared_ptr<TransferState> Node::fetch(Ticket ticket, Blocks blocks, FetchOptions const& options) {
  runtime();
  check(ticket);
  checkRequest(blocks);
  if (blocks.tokens != ticket.tokens) {
    fail(ErrorCode::Mismatch, "the ticket for '{}' has {} tokens, and the blocks are for {}", ticket.id, ticket.tokens,
         blocks.tokens);
  }
  auto const skip = std::max(options.skipTokens, blocks.cachedTokens);
  if (skip > blocks.tokens) fail(ErrorCode::InvalidArgument, "cannot skip {} tokens of {}", skip, blocks.tokens);

  FetchRequest request{.plan = FetchPlan::of(*layout_, ticket, blocks, skip),
                       .timeout = positive("timeout", options.timeout.value_or(timeout_)),
                       .progressRestartsTimeout = !options.timeout,
                       .prefetch = options.prefetch};
  Bytes wanted = 0;
  for (auto const& source : request.plan.sources) {
    checkBoxes(*layout_, blocks, source.boxes);
    wanted += bytesOf(layout_->spec, source.boxes);
  }
  if (skip != 0) request.skippedBytes = bytesOf(layout_->spec, heldBoxes(*layout_, blocks)) - wanted;
  request.gate = runtime().capture(options.after);

  auto state = newTransfer(TransferKind::Fetch, std::move(ticket), std::move(blocks), options.tag);
  state->leavesGap = skip > state->access->blocks.cachedTokens;
  state->written = BlockClaims::writtenBy(*layout_, state->access->blocks, request.plan);
  request.access = state->access;
  bool const isPinned = state->pin != nullptr;  // Once it is admitted, another thread may end it and take the pin.
  table_->admit(state);
  runtime_.fetch(std::move(request), *state, isPinned);
  return state;
}

void Node::help(TransferState const& fetch, Duration timeout) {
  if (::getpid() == process_) runtime_.help(fetch, timeout);
}

void Node::markReady(TransferState& offer, ReadyOptions options) {
  auto const total = offer.ticket.tokens;
  Mark mark{options.layers.value_or(layers_), options.tokens.value_or(total)};
  if (mark.layers.begin > mark.layers.end || mark.layers.end > layout_->spec.layers) {
    fail(ErrorCode::InvalidArgument, "layers {} to {} are not among the model's {}", mark.layers.begin, mark.layers.end,
         layout_->spec.layers);
  }
  if (mark.tokens > total) fail(ErrorCode::InvalidArgument, "cannot mark {} tokens of {} as ready", mark.tokens, total);
  if (options.payload) checkPayload(*options.payload);
  if (offer.ended) return;
  mark.gate = runtime().capture(options.after);
  mark.payload = std::move(options.payload);

  Lock const lock(offer.marking);
  if (offer.growing) {
    mark.growth = offer.growing->add(std::move(options.blocks), mark.tokens);
  } else if (!std::ranges::all_of(options.blocks, [](auto const& ids) { return ids.empty(); })) {
    fail(ErrorCode::InvalidArgument, "blocks were added to '{}', which has all of its own", offer.ticket.id);
  }
  runtime_.post([access = offer.access, mark = std::move(mark)](Machine& machine) mutable {
    machine.markReady(*access, std::move(mark));
  });
}

FetchPlan Node::planOf(Ticket const& ticket) const {
  check(ticket);
  // The ranks do not depend on the tables, so any Cross input's length will do.
  Blocks const blocks{ticket.tokens, std::vector(layout_->groups.size(), BlockTable{.tokens = 1})};
  return FetchPlan::of(*layout_, ticket, blocks, 0);
}

RouteFinding Node::probe(std::string const& address, bool measures, Duration timeout) {
  Address::parse(address);
  auto promise = std::make_shared<std::promise<RouteFinding>>();
  auto future = promise->get_future();
  table().requireOpen();
  // The task alone owns the promise, so that if close() gets in first and the task is dropped, the wait ends at once.
  runtime_.post([address, measures, answer = std::move(promise)](Machine& machine) {
    machine.probe(address, measures, [answer](RouteFinding const& finding) { answer->set_value(finding); });
  });
  if (future.wait_until(deadlineAfter(Clock::now(), timeout)) != std::future_status::ready) {
    fail(ErrorCode::Timeout, "no route to {} was set up within {}", printable(address), formatDuration(timeout));
  }
  try {
    auto finding = future.get();
    if (finding.error) throw Error(*finding.error);
    return finding;
  } catch (std::future_error const&) {
    throw table_->fault().value_or(Error(ErrorCode::Closed, "the transceiver was closed"));
  }
}

bool Node::drain(Duration timeout) {
  auto const deadline = deadlineAfter(Clock::now(), timeout);
  table().refuseNew();
  runtime_.post([](Machine& machine) { machine.drain(); });
  if (!table_->waitUntilIdle(timeout)) return false;
  // Without its release, an offer would hold its blocks until its lease ends.
  for (; runtime_.hasUnsentNotes(); std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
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
    if (!runtime_.close()) abandon(shared_from_this());
  });
}

}  // namespace kvferry::detail::transceiver
