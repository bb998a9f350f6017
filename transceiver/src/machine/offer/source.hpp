#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "machine/actions.hpp"

namespace kvferry::detail::transceiver {

/// Block ids that a streaming offer adds to its tables. The caller's thread has checked them.
struct TableGrowth {
  std::vector<BlockTable> tables;  ///< For each group: the new ids, and the position of the first in the request.
  Tokens coveredTokens = 0;        ///< The leading tokens that have blocks from now on.
};

/// Data that becomes ready when its gate opens.
struct Mark {
  Range layers;
  Tokens tokens = 0;
  std::shared_ptr<Gate> gate;
  std::optional<std::string> payload;
  std::optional<TableGrowth> growth;
};

/// What an offer serves: blocks, how much of them is ready, and the payload.
class Source {
 public:
  /// The tables have an entry for each of the request's blocks. Without `first.growth`, all are filled in.
  Source(Settings const& settings, std::shared_ptr<BlockAccess> access, Mark first);

  /// The payload and the new blocks count at once, and the data when takeReadyMark() has returned this mark.
  void add(Mark mark);

  /// The oldest mark, if its gate has opened. Throws what the gate does.
  std::optional<Mark> takeReadyMark();
  bool isGated() const { return !marks_.empty(); }

  std::shared_ptr<BlockAccess> const& access() const { return access_; }
  Blocks const& blocks() const { return access_->blocks; }
  std::string const& payload() const { return payload_; }

  /// The ready tokens of each model layer. The layers of other stages count as complete.
  std::vector<Tokens> const& ready() const { return ready_; }
  bool isAllReady() const;
  bool streams() const { return streams_; }

  /// Where the next table segment for a direct reader ends. `begin` means that there is none to send yet.
  Tokens endOfSegment(Tokens begin) const;

 private:
  void grow(TableGrowth const& growth);

  Settings const& settings_;
  std::shared_ptr<BlockAccess> access_;
  bool streams_;
  Tokens coveredTokens_;
  std::vector<Tokens> ready_;
  std::deque<Mark> marks_;
  std::string payload_;
};

}  // namespace kvferry::detail::transceiver
