#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "machine/offer/release_rule.hpp"
#include "machine/offer/source.hpp"

namespace kvferry::detail::transceiver {

struct Offer;

/// One receiver's attempt at one offer. Its connection owns it. The resolver points to it until the offer exists, and
/// from then on the offer does; Offers::withdraw and Offers::OnRefused are the only ways out of either.
struct Read {
  ConnectionId connection = 0;
  std::shared_ptr<Reader const> reader;
  wire::Fetch request;
  Offer* offer = nullptr;
  bool granted = false;
  bool takesEarlyCredits = false;
  Tokens tablesSent = 0;  ///< The leading tokens whose block tables it has been sent, or needs none for.
};

struct Offer {
  Source source;
  ReleaseRule releaseRule;
  Duration lease{};
  std::multimap<TimePoint, Offer*>::iterator expiry;
  std::vector<Read*> reads;
  Outcome outcome;
  std::optional<TimePoint> started;
  OfferBoard::Posted posted;
  bool isPrefix = false;

  std::string const& id() const { return source.access()->id; }
};

}  // namespace kvferry::detail::transceiver
