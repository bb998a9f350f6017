#pragma once

#include <map>
#include <vector>

#include "kvferry/ticket.hpp"

namespace kvferry::detail::transceiver {

/// A generation rank, as one sender sees it.
struct Reader {
  Descriptor descriptor;

  /// The ranks of its node that deal with this sender, itself included.
  std::vector<Rank> team;
};

enum class ReaderEvent {
  Began,     ///< Its fetch has met the offer.
  Fetched,   ///< Its fetch has succeeded, from this sender or without needing it.
  Released,  ///< It has said that it will not fetch the offer again.
};

/// When an offer has served its purpose: once every rank of one generation node has released it or, unless the offer is
/// held, fetched it. The context side can also release it.
class ReleaseRule {
 public:
  explicit ReleaseRule(bool held) : held_(held) {}

  void note(Reader const& reader, ReaderEvent event);
  void releaseByOwner() { releasedByOwner_ = true; }
  bool isMet() const;

 private:
  struct Teammate {
    std::uint64_t incarnation = 0;
    bool done = false;
  };

  struct Team {
    Topology topology;
    std::vector<Rank> ranks;
    std::map<Rank, Teammate> members;
  };

  bool held_;
  bool releasedByOwner_ = false;
  std::vector<Team> teams_;
};

}  // namespace kvferry::detail::transceiver
