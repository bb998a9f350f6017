#include "machine/offer/id_resolver.hpp"

#include <algorithm>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::transceiver {

Offer* IdResolver::find(std::string const& id) {
  auto const entry = offers_.find(id);
  return entry == offers_.end() ? nullptr : &entry->second;
}

std::optional<Error> IdResolver::whyNever(std::string const& id) const {
  if (auto const* code = ended_.find(id)) {
    return makeError(*code, "the offer '{}' has ended: {}", id,
                     *code == ErrorCode::OfferEnded ? "it was fetched or released" : toString(*code));
  }
  if (draining_) return makeError(ErrorCode::Closed, "the context rank is draining, and has no offer '{}'", id);
  return std::nullopt;
}

Offer& IdResolver::add(Offer offer) {
  auto const& id = offer.id();
  auto const [entry, added] = offers_.try_emplace(id, std::move(offer));
  KVFERRY_CHECK(added);
  if (auto const* early = early_.find(entry->first)) {
    for (auto const& [reader, event] : *early) entry->second.releaseRule.note(*reader, event);
  }
  return entry->second;
}

void IdResolver::remove(Offer const& offer, ErrorCode ending) {
  ended_[offer.id()] = ending;
  offers_.erase(offers_.find(offer.id()));
}

void IdResolver::removeWaiting(Read const& read) {
  auto const [first, last] = waiting_.equal_range(read.request.id);
  auto const entry = std::find_if(first, last, [&](auto const& each) { return each.second == &read; });
  KVFERRY_CHECK(entry != last);
  waiting_.erase(entry);
}

std::vector<Read*> IdResolver::takeWaiting(std::string const& id) {
  std::vector<Read*> reads;
  auto const [first, last] = waiting_.equal_range(id);
  for (auto entry = first; entry != last; ++entry) reads.push_back(entry->second);
  waiting_.erase(first, last);
  return reads;
}

void IdResolver::noteEarly(std::string const& id, std::shared_ptr<Reader const> const& reader, ReaderEvent event) {
  constexpr std::size_t kMostForAnId = 4096;
  if (hasEnded(id)) return;
  auto& events = early_[id];
  std::pair const noted{reader, event};
  if (events.size() < kMostForAnId && std::ranges::count(events, noted) == 0) events.push_back(noted);
}

std::vector<Read*> IdResolver::drain() {
  draining_ = true;
  std::vector<Read*> reads;
  for (auto const& entry : std::exchange(waiting_, {})) reads.push_back(entry.second);
  return reads;
}

}  // namespace kvferry::detail::transceiver
