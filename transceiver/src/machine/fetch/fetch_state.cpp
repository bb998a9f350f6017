#include "machine/fetch/fetch_state.hpp"

#include <algorithm>
#include <utility>

#include "kvferry/detail/fail.hpp"
#include "machine/turn_queue.hpp"

namespace kvferry::detail::transceiver {
namespace {

/// Calls visit(model layer, bytes) for each layer of each box.
template <class Visit>
void forEachLayer(CacheSpec const& spec, std::span<Box const> boxes, Visit visit) {
  for (auto const& box : boxes) {
    auto const bytes = bytesOf(spec, box) / box.layers.size();
    for (auto i = box.layers.begin; i < box.layers.end; ++i) visit(spec.groups[box.group].layers[i], bytes);
  }
}

}  // namespace

FetchPlan FetchPlan::of(Layout const& layout, Ticket const& ticket, Blocks const& blocks, Tokens skipTokens) {
  std::vector<Rank> ranks;
  ranks.reserve(ticket.ranks.size());
  for (auto const& descriptor : ticket.ranks) ranks.push_back(descriptor.rank);
  auto const descriptorOf = [&](Rank rank) -> Descriptor const& {
    return ticket.ranks.at(std::find(ranks.begin(), ranks.end(), rank) - ranks.begin());
  };

  auto byRank = makePlan(layout, blocks, skipTokens, ticket.ranks.front().topology, ranks);
  FetchPlan plan;
  for (auto& source : byRank.sources) plan.sources.push_back({descriptorOf(source.rank), std::move(source.boxes)});
  for (auto const rank : byRank.unread) plan.unread.push_back(descriptorOf(rank));
  return plan;
}

std::vector<Descriptor> FetchPlan::senders() const {
  auto all = unread;
  for (auto const& plan : sources) all.push_back(plan.sender);
  return all;
}

Bytes SourceFetch::turn() const { return uncut + (fetch.request.prefetch ? TurnQueue::kPrefetch : 0); }

void SourceFetch::rewind(Layout const& layout) {
  cutter = Cutter(layout, fetch.request.access->blocks.tokens, plan.boxes);
  uncut = bytesOf(layout.spec, plan.boxes);
  early = Early::No;
  declined = false;
}

FetchState::FetchState(Layout const& layout, FetchRequest fetchRequest, wire::Attempt& nextAttempt)
    : request(std::move(fetchRequest)),
      progressed(request.access->created),
      renewed(progressed),
      missingInLayer_(layout.spec.layers) {
  for (auto const& plan : request.plan.sources) {
    sources.push_back({*this, plan, nextAttempt++, Cutter(layout, request.access->blocks.tokens, plan.boxes),
                       bytesOf(layout.spec, plan.boxes)});
    forEachLayer(layout.spec, plan.boxes, [&](std::uint32_t layer, Bytes bytes) {
      missingInLayer_[layer] += bytes;
      total_ += bytes;
    });
  }
  missing_ = total_;
  for (std::uint32_t layer = 0; layer < layout.spec.layers; ++layer) {
    if (missingInLayer_[layer] == 0) unconfirmed_.push_back(layer);
  }
}

void FetchState::noteArrived(CacheSpec const& spec, std::span<Box const> boxes) {
  forEachLayer(spec, boxes, [&](std::uint32_t layer, Bytes bytes) {
    KVFERRY_CHECK(bytes <= missingInLayer_[layer]);
    missing_ -= bytes;
    if ((missingInLayer_[layer] -= bytes) == 0) unconfirmed_.push_back(layer);
  });
}

bool FetchState::hasEverything() const {
  // The payload comes with a sender's last data, so even a fetch that needs none of that data waits for it.
  return missing_ == 0 && std::ranges::all_of(sources, [&](SourceFetch const& source) {
           return source.state == SourceFetch::State::Granted &&
                  std::ranges::min(source.ready) >= request.access->blocks.tokens;
         });
}

bool FetchState::beginRound() {
  if (round || request.gate) return false;
  bool const isLast = hasEverything();
  if (!isLast && !mismatch && (!byLayer || unconfirmed_.empty())) return false;
  round = Round{isLast, std::exchange(unconfirmed_, {}), mismatch};
  for (auto& source : sources) {
    source.checking = source.state == SourceFetch::State::Granted && source.early != SourceFetch::Early::Served &&
                      !(source.posted && source.board.stillHas(*source.posted));
  }
  return true;
}

bool FetchState::isRoundAnswered() const {
  return round && std::ranges::none_of(sources, [](SourceFetch const& source) { return source.checking; });
}

char const* FetchState::phase() const {
  auto const any = [&](SourceFetch::State state) {
    return std::ranges::any_of(sources, [&](SourceFetch const& source) { return source.state == state; });
  };
  if (any(SourceFetch::State::Unasked)) return "connecting";
  if (any(SourceFetch::State::Asked) || !started) return round ? "confirming" : "waiting";
  return round && round->isLast ? "confirming" : "receiving";
}

std::string FetchState::whatIsMissing() const {
  if (request.gate) return "the work that it was to follow has not finished";
  for (auto const& source : sources) {
    auto const& sender = source.plan.sender;
    if (source.state == SourceFetch::State::Unasked)
      return fmt::format("the connection to {} is not up yet", printable(sender.address));
    if (source.state == SourceFetch::State::Asked) {
      return fmt::format("context rank {} at {} has not offered it, or does not answer", sender.rank,
                         printable(sender.address));
    }
  }
  if (missing_ == 0) return "all bytes arrived, but a sender has not confirmed them";
  return fmt::format("{} of {} arrived", formatBytes(total_ - missing_), formatBytes(total_));
}

}  // namespace kvferry::detail::transceiver
