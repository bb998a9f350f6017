#pragma once

#include <map>
#include <memory>
#include <vector>

#include "kvferry/ticket.hpp"

namespace kvferry::detail {

/// A generation rank, as one sender sees it.
struct Reader {
  Descriptor descriptor;

  /// The ranks of its node that deal with this sender, itself included.
  std::vector<Rank> team;
};

/// Which generation ranks are done with an offer. It is complete when one node's whole team is.
class Readership {
 public:
  /// Notes that a reader has begun a fetch, or that it has finished one or released the offer.
  void note(Reader const& reader, bool done);

  bool isComplete() const;

 private:
  struct Member {
    std::uint64_t incarnation = 0;
    bool done = false;
  };

  struct Team {
    Topology topology;
    std::vector<Rank> ranks;
    std::map<Rank, Member> members;
  };

  std::vector<Team> teams_;
};

}  // namespace kvferry::detail
