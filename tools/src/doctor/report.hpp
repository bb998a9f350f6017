#pragma once

#include <optional>
#include <string>
#include <vector>

#include "doctor/trials.hpp"

namespace kvferry::tools {

/// All that `kvferry doctor` found. It has local pairs, or a peer, which may be the context side of a pair.
struct Diagnosis {
  Inventory inventory;
  std::optional<PeerCheck> peer;
  std::vector<Trial> localPairs;
  std::optional<PairCheck> pair;

  /// Whether the peer and the pair can be used, or every local pair worked.
  bool healthy() const;
};

struct Advice {
  std::string finding;
  std::string change;
};

/// What stops a transfer comes first, and then what slows one.
std::vector<Advice> adviseOn(Diagnosis const& diagnosis);

std::string toText(Diagnosis const& diagnosis);
std::string toJson(Diagnosis const& diagnosis);

}  // namespace kvferry::tools
