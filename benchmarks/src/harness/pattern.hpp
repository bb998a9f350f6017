#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "harness/cache_values.hpp"
#include "harness/pattern_cells.hpp"
#include "kvferry/blocks.hpp"
#include "kvferry/detail/allocation.hpp"
#include "kvferry/layout.hpp"

namespace kvferry::benchmarks {

/// What a request holds. Two requests have the same bytes at a token exactly where they have the same seed for it.
struct RequestContent {
  std::uint64_t seed = 0;  ///< For state, cross attention, and the tokens past `runs`.

  /// A seed for each leading run of `runTokens` tokens.
  std::vector<std::uint64_t> runs;
  Tokens runTokens = 1;

  std::uint64_t seedOf(Tokens token) const { return token / runTokens < runs.size() ? runs[token / runTokens] : seed; }
};

/// Applies an action to every head of every token in every region, and returns how many bytes a check found wrong.
class CellVisitor {
 public:
  virtual ~CellVisitor() = default;
  virtual Bytes visit(CellAction action, std::span<CellRegion const> regions, std::span<CellToken const> tokens) = 0;
};

/// The cells that one rank holds of one request.
struct RequestCells {
  std::vector<std::vector<CellToken>> groups;  ///< Each in token order.

  /// Leaves out the first `skipTokens`, except in State and Cross groups.
  static RequestCells of(Layout const& layout, Blocks const& blocks, RequestContent const& content,
                         Tokens skipTokens = 0);
};

/// Writes and checks data that differs with every byte's place in a request, on the host or a GPU.
/// Every call returns when the work is done.
class DataPattern {
 public:
  static constexpr Range kAllLayers{0, UINT32_MAX};

  /// The parts in a format that `values` lacks, or all of them if it is null, get random bytes.
  explicit DataPattern(Layout const& layout, std::shared_ptr<CacheValues> values = nullptr);

  void write(RequestCells const& cells, Range modelLayers = kAllLayers);
  void poison(RequestCells const& cells);
  Bytes countWrong(RequestCells const& cells);

  /// The bytes of this run of the pool that are not poison.
  Bytes countUnpoisoned(std::byte* data, Bytes size);

  Bytes bytesOf(RequestCells const& cells) const;
  std::vector<CellRegion> const& regions(std::size_t group) const { return groups_.at(group).regions; }

 private:
  struct GroupRegions {
    std::vector<CellRegion> regions;
    std::vector<std::uint32_t> modelLayers;  ///< Of each region, so ascending.
  };

  void giveValues(CellRegion& region, Memory memory, std::string const& format, std::uint32_t layer, std::size_t part);
  Bytes visit(CellAction action, RequestCells const& cells, Range modelLayers);

  std::shared_ptr<CacheValues> values_;
  std::map<std::string, std::shared_ptr<detail::Allocation>> valuesOnGpu_;  ///< By format.
  std::vector<GroupRegions> groups_;
  std::unique_ptr<CellVisitor> visitor_;
};

}  // namespace kvferry::benchmarks
