#pragma once

#include <algorithm>
#include <map>

#include "directory/directory_keys.hpp"
#include "http/reactor.hpp"
#include "kvferry/client.hpp"
#include "kvferry/transceiver.hpp"

namespace kvferry::server {

struct TransferRecord {
  Transfer transfer;
  std::optional<Outcome> outcome;
  bool takesMarks = false;  ///< It streams, and the sequence has kept its length.

  std::string const& id() const { return transfer.ticket().id; }
};

/// The right of one PUT or GET to touch a sequence's blocks. Each piece being copied shares `blocks`, and so its pin.
struct BodyAccess {
  std::shared_ptr<Blocks const> blocks;
  std::optional<Error> revoked;
};

/// One of the server's sequences.
struct Entry {
  struct Waiter {
    std::function<bool(Entry const&)> satisfied;
    Task answer;
    Subscription timeout;
  };

  std::string id;
  SequenceState state = SequenceState::Allocated;
  Sequence sequence;  ///< Holds nothing once the entry has failed or is deleted, nor while it is lent.

  /// Its tables, while another thread has the sequence to append to, truncate or fork it.
  std::optional<std::vector<BlockTable>> lent;

  Tokens tokens = 0;
  Tokens cachedTokens = 0;
  Tokens crossTokens = 0;
  Bytes kvBytes = 0;
  bool wasReady = false;       ///< At some length, so its Cross blocks are filled, and may be shared.
  bool putUnfinished = false;  ///< Which may have left its recurrent state half written.

  Prompt prompt;  ///< Its known tokens, if the directory is to hear of them.
  Tokens publishedRuns = 0;

  std::string attachment;
  std::optional<Duration> ttl;
  TimePoint created;
  TimePoint grown;  ///< When it last got blocks to write.
  TimePoint lastUsed;
  Subscription expiry;
  bool deleted = false;
  bool deleteWhenDone = false;

  std::map<std::uint32_t, Tokens> readyTokens;  ///< By model layer, from the first mark on.
  std::string payload;                          ///< From a mark, for offers that come later.

  std::optional<TransferRecord> fetch;
  std::vector<TransferRecord> offers;  ///< The latest, which is last, and all that have not ended.
  std::weak_ptr<BodyAccess> upload;    ///< The latest.

  /// Shared by all PUTs and their pieces, so it lives until even a replaced PUT's last piece has landed.
  std::weak_ptr<Blocks const> uploadBlocks;
  std::string filledByKey;  ///< The Idempotency-Key of the PUT that made it ready.

  std::vector<std::weak_ptr<BodyAccess>> downloads;
  std::map<std::uint64_t, Waiter> waiters;

  bool offered() const {
    return std::ranges::any_of(offers, [](auto const& offer) { return !offer.outcome; });
  }
  bool streamsOut() const {
    return std::ranges::any_of(offers, [](auto const& offer) { return offer.takesMarks && !offer.outcome; });
  }
  bool transferring() const { return offered() || (fetch && !fetch->outcome); }
  bool uploading() const { return !uploadBlocks.expired(); }
  bool streaming() const {
    return uploading() || std::ranges::any_of(downloads, [](auto const& access) { return !access.expired(); });
  }
  std::vector<BlockTable> tables() const {
    return sequence ? sequence.tables() : lent.value_or(std::vector<BlockTable>());
  }
  std::uint64_t blockCount() const {
    std::uint64_t count = 0;
    for (auto const& table : tables()) count += table.ids.size() - std::ranges::count(table.ids, kNoBlock);
    return count;
  }
};

using EntryPtr = std::shared_ptr<Entry>;

}  // namespace kvferry::server
