#include "machine/fetch.hpp"

#include <algorithm>
#include <utility>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail {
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

Itinerary Itinerary::of(Layout const& layout, Ticket const& ticket, Blocks const& blocks, Tokens skipTokens) {
  std::vector<Rank> ranks;
  ranks.reserve(ticket.ranks.size());
  for (auto const& descriptor : ticket.ranks) ranks.push_back(descriptor.rank);
  auto const descriptorOf = [&](Rank rank) -> Descriptor const& {
    return ticket.ranks.at(std::find(ranks.begin(), ranks.end(), rank) - ranks.begin());
  };

  auto plan = makePlan(layout, blocks, skipTokens, ticket.ranks.front().topology, ranks);
  Itinerary itinerary;
  for (auto& source : plan.sources) itinerary.sources.push_back({descriptorOf(source.rank), std::move(source.boxes)});
  for (auto const rank : plan.unread) itinerary.unread.push_back(descriptorOf(rank));
  return itinerary;
}

std::vector<Descriptor> Itinerary::senders() const {
  auto all = unread;
  for (auto const& stop : sources) all.push_back(stop.sender);
  return all;
}

Fetch::Fetch(Layout const& layout, FetchRequest fetchRequest, wire::Attempt& nextAttempt)
    : request(std::move(fetchRequest)), missingInLayer_(layout.spec.layers) {
  for (auto const& stop : request.itinerary.sources) {
    legs.push_back({*this, stop, nextAttempt++, Cutter(layout, request.access->blocks.tokens, stop.boxes)});
    forEachLayer(layout.spec, stop.boxes, [&](std::uint32_t layer, Bytes bytes) {
      missingInLayer_[layer] += bytes;
      total_ += bytes;
    });
  }
  missing_ = total_;
  for (std::uint32_t layer = 0; layer < layout.spec.layers; ++layer) {
    if (missingInLayer_[layer] == 0) unconfirmed_.push_back(layer);
  }
}

void Fetch::noteArrived(CacheSpec const& spec, std::span<Box const> boxes) {
  forEachLayer(spec, boxes, [&](std::uint32_t layer, Bytes bytes) {
    missing_ -= bytes;
    if ((missingInLayer_[layer] -= bytes) == 0) unconfirmed_.push_back(layer);
  });
}

bool Fetch::hasEverything() const {
  // The payload comes with a sender's last data, so even a fetch that needs none of that data waits for it.
  return missing_ == 0 && std::all_of(legs.begin(), legs.end(), [&](Leg const& leg) {
           return leg.state == Leg::State::Granted &&
                  *std::min_element(leg.ready.begin(), leg.ready.end()) >= request.access->blocks.tokens;
         });
}

bool Fetch::beginRound() {
  if (round || request.gate) return false;
  bool const isLast = hasEverything();
  if (!isLast && (!byLayer || unconfirmed_.empty())) return false;
  round = Round{isLast, std::exchange(unconfirmed_, {})};
  for (auto& leg : legs) leg.checking = leg.state == Leg::State::Granted;
  return true;
}

bool Fetch::isRoundAnswered() const {
  return round && std::none_of(legs.begin(), legs.end(), [](Leg const& leg) { return leg.checking; });
}

char const* Fetch::phase() const {
  auto const any = [&](Leg::State state) {
    return std::any_of(legs.begin(), legs.end(), [&](Leg const& leg) { return leg.state == state; });
  };
  if (any(Leg::State::Unasked)) return "connecting";
  if (any(Leg::State::Asked) || !started) return round ? "confirming" : "waiting";
  return round && round->isLast ? "confirming" : "receiving";
}

std::string Fetch::whatIsMissing() const {
  if (request.gate) return "the work that it was to follow has not finished";
  for (auto const& leg : legs) {
    auto const& sender = leg.stop.sender;
    if (leg.state == Leg::State::Unasked)
      return fmt::format("the connection to {} is not up yet", printable(sender.address));
    if (leg.state == Leg::State::Asked) {
      return fmt::format("context rank {} at {} has not offered it, or does not answer", sender.rank,
                         printable(sender.address));
    }
  }
  if (missing_ == 0) return "all bytes arrived, but a sender has not confirmed them";
  return fmt::format("{} of {} arrived", formatBytes(total_ - missing_), formatBytes(total_));
}

}  // namespace kvferry::detail
