#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "kvferry/outcome.hpp"
#include "kvferry/topology.hpp"

namespace kvferry {

/// Totals for offers, or for fetches, since start-up.
struct TransferCounters {
  std::uint64_t succeeded = 0;
  std::map<ErrorCode, std::uint64_t> failed;
  Bytes bytes = 0;
  Bytes skippedBytes = 0;
  Duration waiting{};
  Duration moving{};
  Bytes wireBytes = 0;  ///< What `bytes` came to after compression.
};

/// Totals for look-ups since start-up.
struct LookupCounters {
  std::uint64_t hits = 0;
  std::uint64_t misses = 0;
  Tokens tokens = 0;  ///< Of the hits.
};

struct StagingStatus {
  Bytes allocatedBytes = 0;  ///< Slots, fallback and tables. Nothing is freed before close(), so it is the peak.
  Bytes limitBytes = 0;      ///< What that can grow to.
  Bytes usedBytes = 0;
  Bytes fallbackBytes = 0;
  Bytes chunkBytes = 0;
  unsigned lanes = 0;
  std::uint64_t allocations = 0;    ///< Of staging memory, since start-up. Flat after warm-up.
  std::uint64_t registrations = 0;  ///< Likewise, with the transport.
  std::uint64_t fallbackUses = 0;   ///< Chunks that went through the fallback pool.
};

struct PeerStatus {
  std::string address;
  Rank rank = 0;
  TransferKind kind = TransferKind::Fetch;  ///< What this node does on the connection.
  Route route;
};

/// A transfer that has not ended, and so holds blocks.
struct TransferStatus {
  std::string id;
  TransferKind kind = TransferKind::Fetch;

  /// For an offer "computing", "offered" or "sending"; for a fetch "connecting", "waiting", "receiving" or
  /// "confirming"; for either, "pending" at first and "ending" at last.
  std::string phase;

  std::vector<std::string> peers;
  std::uint64_t blocks = 0;
  Duration age{};
  std::string tag;
};

enum class Stage { Pack, Wire, Unpack, Copy };

/// "pack", "wire", "unpack", or "copy" for the direct path.
std::string_view toString(Stage stage) noexcept;

struct Status {
  TransferCounters offers;
  TransferCounters fetches;
  std::map<Stage, Duration> stageTime;  ///< Summed over chunks, which overlap.
  StagingStatus staging;
  std::vector<PeerStatus> peers;
  std::vector<TransferStatus> transfers;
  LookupCounters lookupsAsked;   ///< By this rank.
  LookupCounters lookupsServed;  ///< For peers. Each round counts.
};

/// One stage of one chunk.
struct TraceEvent {
  std::string id;
  TransferKind kind = TransferKind::Fetch;
  Stage stage = Stage::Copy;
  unsigned lane = 0;
  Bytes bytes = 0;
  TimePoint begin;
  TimePoint end;
};

}  // namespace kvferry
