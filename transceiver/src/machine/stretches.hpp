#pragma once

#include <memory>
#include <span>
#include <vector>

#include "machine/actions.hpp"

/// On the direct path a long block table travels in stretches of tokens, so that the copy of the first hides the
/// journey of the rest.
namespace kvferry::detail {

/// Where the stretch that begins at `begin` ends. The first has `entries` of the longest table, and later ones grow, so
/// that there are few launches.
Tokens endOfStretch(Layout const& layout, Blocks const& blocks, Tokens begin, std::size_t entries);

/// The entries that the tokens [begin, end) need. State and Cross tables go with the request's last token.
std::vector<BlockTable> tablesOfStretch(Layout const& layout, Blocks const& blocks, Tokens begin, Tokens end);

/// The stretches that one sender has sent for one fetch.
class Stretches {
 public:
  /// `cutter` has cut nothing yet.
  explicit Stretches(Cutter cutter) : checker_(std::move(cutter)) {}

  /// Takes the next stretch. Throws unless it follows the last, and its tables hold every cell that is wanted of it.
  void add(Layout const& sender, Blocks blocks, Tokens end);

  /// As Cutter::next, but within one stretch, whose blocks the job gets too.
  Bytes cut(Cutter& cutter, Bytes maxBytes, std::span<Tokens const> ready, Job& job);

 private:
  struct Stretch {
    Tokens end = 0;
    std::shared_ptr<Blocks const> blocks;
  };

  Cutter checker_;  ///< Runs ahead of the fetch's own, so that what is checked is exactly what will be read.
  std::vector<Stretch> stretches_;
  std::size_t current_ = 0;
  std::vector<Tokens> limits_;
};

}  // namespace kvferry::detail
