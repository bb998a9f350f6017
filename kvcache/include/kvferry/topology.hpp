#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "kvferry/spec.hpp"

namespace kvferry {

using Rank = std::uint32_t;

/// How one side divides a model over its ranks. Rank = (stage × tp + TP index) × cp + CP index.
struct Topology {
  std::uint32_t tp = 1;
  std::uint32_t pp = 1;
  std::uint32_t cp = 1;  ///< Divides tokens. For the generation side only.

  /// A request lives on one TP index of each stage, with all its heads.
  bool attentionDp = false;

  /// Layers in each stage. If empty they are divided evenly, and the first stages take the remainder.
  std::vector<std::uint32_t> stageLayers;

  /// CP deals runs of this many tokens round-robin. If 0, each CP rank holds one contiguous run of whole blocks.
  std::uint32_t cpInterleave = 0;

  /// "tp=4,pp=2", "tp=8,attention_dp=1", "stages=10:11:11", "cp=4,cp_interleave=16". Throws InvalidArgument.
  static Topology parse(std::string_view text);
  std::string toString() const;

  /// Throws InvalidArgument for a zero, more than 65,536 ranks, or stageLayers that are not one for each stage.
  void validate() const;

  std::uint32_t ranks() const { return tp * pp * cp; }

  friend bool operator==(Topology const&, Topology const&) = default;
};

/// The numbers from `begin` up to, but not including, `end`.
struct Range {
  std::uint32_t begin = 0;
  std::uint32_t end = 0;

  std::uint32_t size() const { return end - begin; }
  bool empty() const { return end == begin; }
  bool contains(std::uint32_t value) const { return value >= begin && value < end; }

  friend bool operator==(Range, Range) = default;
};

/// The layers and heads that one rank holds.
struct Shard {
  struct Group {
    Range layers;              ///< Indices into GroupSpec::layers. May be empty under PP.
    std::vector<Range> heads;  ///< For each part.
  };

  Range layers;  ///< The model's layer numbers.
  std::vector<Group> groups;

  /// Throws InvalidArgument if the rank is not in the topology, or the topology does not fit the model.
  static Shard of(CacheSpec const& spec, Topology const& topology, Rank rank);
};

}  // namespace kvferry
