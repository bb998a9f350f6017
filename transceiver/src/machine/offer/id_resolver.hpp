#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "machine/offer/offer.hpp"
#include "machine/offer/recent_ids.hpp"

namespace kvferry::detail::transceiver {

/// Finds an offer by its id, and keeps what arrives for an id before its offer does. It owns the offers.
class IdResolver {
 public:
  Offer* find(std::string const& id);

  /// The error for a read of an id that has no offer and will get none.
  std::optional<Error> whyNever(std::string const& id) const;
  bool hasEnded(std::string const& id) const { return ended_.find(id) != nullptr; }

  /// Applies the releases that came early. The reads that did are for takeWaiting().
  Offer& add(Offer offer);

  /// Destroys the offer, and remembers how it ended.
  void remove(Offer const& offer, ErrorCode ending);

  void addWaiting(Read& read) { waiting_.emplace(read.request.id, &read); }
  void removeWaiting(Read const& read);
  std::vector<Read*> takeWaiting(std::string const& id);
  void noteEarly(std::string const& id, std::shared_ptr<Reader const> const& reader, ReaderEvent event);

  /// No more offers will come. Returns the reads that were waiting for one.
  std::vector<Read*> drain();

 private:
  static constexpr std::size_t kRememberedIds = 65536;

  std::unordered_map<std::string, Offer> offers_;
  std::multimap<std::string, Read*> waiting_;
  RecentIds<ErrorCode> ended_{kRememberedIds};
  RecentIds<std::vector<std::pair<std::shared_ptr<Reader const>, ReaderEvent>>> early_{kRememberedIds};
  bool draining_ = false;
};

}  // namespace kvferry::detail::transceiver
