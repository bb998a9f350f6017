#include "runtime/tuning.hpp"

#include <algorithm>
#include <thread>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/rounding.hpp"
#include "kvferry/detail/system.hpp"

namespace kvferry {
namespace detail::transceiver {
namespace {

using namespace std::chrono_literals;

constexpr unsigned kMaxLanes = 64;

/// A GPU cache's staging, on the GPU and again pinned. A smaller pool gets as much as it has itself, down to the least.
constexpr Bytes kDefaultLimit = 256_MiB;
constexpr Bytes kLeastDefaultLimit = 64_MiB;

/// A host's chunks in flight should stay in its caches between copy and send.
constexpr Bytes kHostChunk = 512_KiB;

/// What 200 Gb/s bring in the interval. At twice that, six such batches cover one of an engine's longest kernels.
constexpr Bytes kBatchBytes = 24_MiB;
constexpr Duration kBatchInterval = 1ms;
constexpr Bytes kMostBatchStreams = 6;

/// Each slot is registered by itself, so very small ones do not fill the budget.
constexpr Bytes kMostDefaultPairs = 128;

/// The ranks of a node that are taken to share a host.
constexpr unsigned kRanksOnAHost = 8;

constexpr Bytes kSmallestChunk = 4_KiB;
constexpr Bytes kLargestChunk = 1_GiB;

/// With this many cores, a thread can be kept awake without taking a core from one that has work.
constexpr unsigned kManyCores = 8;

StagedPath const* firstStagedPath(Path option) {
  auto const rows = stagedPathsFor(option);
  return rows.empty() ? nullptr : &rows.front();
}

void validate(Memory memory, TransceiverOptions const& options) {
  auto const require = [](bool holds, char const* what) {
    if (!holds) fail(ErrorCode::InvalidArgument, "{}", what);
  };
  require(options.lanes.value_or(1) >= 1 && options.lanes.value_or(1) <= kMaxLanes, "lanes must be from 1 to 64");
  require(options.chunkBytes.value_or(1) >= 1 && options.chunkBytes.value_or(1) <= kLargestChunk,
          "the chunk size must be from 1 B to 1 GiB");
  require(options.maxSms.value_or(1) >= 1, "the cap on SMs must be at least 1");
  require(options.maxTransfers >= 1, "the limit on transfers must be at least 1");
  require(options.lease > 0s && options.maxLease > 0s && options.timeout > 0s, "leases and timeouts must be positive");
  require(options.peerTimeout >= 10ms, "the peer timeout must be at least 10 ms");
  require(std::ranges::all_of(options.trustedLinks, [](Link link) { return link == Link::Rdma || link == Link::Tcp; }),
          "the trusted links can be rdma and tcp: no other link is ever encrypted");
  require(!memory.isCuda() || options.compression != Compression::On || options.chunkBytes.value_or(0) % 16 == 0,
          "with compression on, a GPU cache's chunk size must be a multiple of 16");
  auto const* staged = firstStagedPath(options.path);
  if (staged != nullptr && staged->slots == SlotMemory::Gpu && !memory.isCuda()) {
    fail(ErrorCode::InvalidArgument, "the path {} needs a cache on a GPU, and this one is on the host",
         toString(options.path));
  }
}

unsigned defaultLanes(Memory memory, StagedPath const* staged, Site site) {
  if (staged == nullptr && memory.isCuda()) return 1;
  if (staged != nullptr && staged->lanes) return *staged->lanes;
  // A rank that is confined to its own cores has its share already.
  auto const cores = std::min(usableCores(), std::thread::hardware_concurrency() / std::min(site.ranks, kRanksOnAHost));
  // A GPU's host also runs the engine's threads and the kernel's network work, so it gives us half its cores.
  return std::clamp(memory.isCuda() ? cores / 2 : cores, 1U, 8U);
}

/// Beside an engine a GPU moves at most its slots' worth in each gap, so a host's slots are not much smaller than
/// those.
Bytes defaultChunk(Memory memory) { return memory.isCuda() ? 2_MiB : 2 * kHostChunk; }

void chooseChunk(Tuning& tuning, Bytes cell, Memory memory, TransceiverOptions const& options) {
  // Chunks shrink to fit staging that the caller has sized. A cap on the fallback alone leaves the default slots.
  auto const given = options.stagingBytes ? std::max(*options.stagingBytes, options.fallbackBytes.value_or(0)) : 0;
  auto chunk = tuning.staged->chunkBytes.value_or(defaultChunk(memory));
  if (given != 0) chunk = std::min(chunk, std::max(kSmallestChunk, given / 8 / kSmallestChunk * kSmallestChunk));
  auto const least = roundUp(cell + ChunkCipher::kOverhead, Bytes{16});
  tuning.chunkBytes = options.chunkBytes.value_or(std::max(chunk, least));
  tuning.hostChunkBytes = options.chunkBytes.value_or(std::max(kHostChunk, least));
  if (tuning.chunkBytes < cell) {
    fail(ErrorCode::InvalidArgument, "a chunk of {} cannot hold one of this model's cells, of {}",
         formatBytes(tuning.chunkBytes), formatBytes(cell));
  }
}

/// The pairs of slots in one kind of memory. A lone peer gets two thirds of them.
std::size_t defaultPairs(Tuning const& tuning, Memory memory, TransceiverOptions const& options, Site site) {
  auto const pair = 2 * tuning.chunkBytes;
  if (!memory.isCuda()) {
    // Slots of the default size are half empty between two hosts, and so there are half as many.
    auto const pairs = tuning.leastWindow * 3 / (options.chunkBytes || tuning.chunkBytes <= kHostChunk ? 2 : 4);
    return std::clamp<Bytes>(pairs, 1, std::max<Bytes>(1, kDefaultLimit / pair));
  }
  auto const limit = std::clamp(site.poolBytes, kLeastDefaultLimit, kDefaultLimit);
  auto const tables =
      tuning.tableBytes + std::min(kMostBatchStreams, limit / kBatchBytes) * Copier::bytesOnGpu(Copier::Tables::Batch);
  return std::clamp<Bytes>((limit - tables) / pair, 1, kMostDefaultPairs);
}

void chooseSlots(Tuning& tuning, Memory memory, TransceiverOptions const& options, Site site) {
  bool const onBoth = memory.isCuda() && tuning.staged->slots != SlotMemory::Gpu;
  auto const kinds = onBoth ? 2 : 1;
  auto const pair = 2 * tuning.chunkBytes;
  auto const wanted = defaultPairs(tuning, memory, options, site);

  // What a lone peer can take is allocated at start-up, and the rest when more peers come.
  SlotCounts all;
  all.preallocated = options.stagingBytes ? *options.stagingBytes / pair : (wanted - wanted / 3) * kinds;
  all.fallback = options.fallbackBytes   ? *options.fallbackBytes / pair
                 : !options.stagingBytes ? wanted / 3 * kinds
                 : all.preallocated == 0 ? wanted * kinds
                                         : all.preallocated / 2;
  if (all.total() == 0 || (options.stagingBytes.value_or(0) != 0 && all.preallocated == 0)) {
    fail(ErrorCode::InvalidArgument, "staging needs room for a chunk in each direction, which is {}",
         formatBytes(pair));
  }

  if (tuning.staged->slots == SlotMemory::Gpu) {
    tuning.gpuSlots = all;
  } else if (SlotCounts const half{all.preallocated / 2, all.fallback / 2}; onBoth && half.total() >= 2) {
    tuning.gpuSlots = half;  // Fewer would overlap nothing.
  }
  tuning.hostSlots = {all.preallocated - tuning.gpuSlots.preallocated, all.fallback - tuning.gpuSlots.fallback};
}

void chooseBatches(Tuning& tuning) {
  auto const slots = 2 * tuning.gpuSlots.total();
  if (slots == 0) return;
  tuning.batchBytes = kBatchBytes;
  tuning.batchChunks = std::max<std::size_t>(slots / 4, 1);
  tuning.batchInterval = kBatchInterval;
  tuning.batchStreams =
      static_cast<unsigned>(std::clamp<Bytes>(slots * tuning.chunkBytes / kBatchBytes, 1, kMostBatchStreams));
  tuning.tableBytes += tuning.batchStreams * Copier::bytesOnGpu(Copier::Tables::Batch);
}

}  // namespace

Site Site::of(Layout const& layout) {
  Site site{.poolBytes = 0, .ranks = layout.topology.ranks()};
  auto const shard = Shard::of(layout.spec, layout.topology, layout.rank);
  for (std::size_t g = 0; g < layout.groups.size(); ++g) {
    auto const& parts = layout.spec.groups[g].parts;
    Bytes const rows = Bytes{layout.groups[g].blocks} * layout.groups[g].blockSize * shard.groups[g].layers.size();
    for (std::size_t p = 0; p < shard.groups[g].heads.size(); ++p) {
      site.poolBytes += rows * shard.groups[g].heads[p].size() * parts[p].cellBytes;
    }
  }
  return site;
}

Tuning Tuning::choose(CacheSpec const& spec, Memory memory, TransceiverOptions const& options, Site site) {
  validate(memory, options);
  Tuning tuning{.staged = firstStagedPath(options.path)};
  tuning.lanes = options.lanes.value_or(defaultLanes(memory, tuning.staged, site));
  tuning.leastWindow = std::max(2 * tuning.lanes, 8U);
  tuning.mapsPools = options.path == Path::Auto || options.path == Path::Direct;
  if (memory.isCuda()) tuning.tableBytes = Copier::bytesOnGpu(tuning.queueTables());
  if (tuning.staged != nullptr) {
    chooseChunk(tuning, largestCell(spec), memory, options);
    chooseSlots(tuning, memory, options, site);
    chooseBatches(tuning);
  }

  // Four SMs fill PCIe with long fragments, and twice as many with any.
  tuning.pcieSms = std::min(8U, options.maxSms.value_or(8));
  tuning.directSms = options.maxSms.value_or(0);
  // Across a link SMs mostly wait, and the engine's kernels behind them. These keep 1.5 MiB of reads in flight.
  tuning.peerGpuSms = options.maxSms.value_or(24);

  // On few cores threads wait longer for each other's turns, and yielding to one costs less than waking it.
  bool const manyCores = usableCores() >= kManyCores;
  tuning.spin = manyCores ? 50us : 300us;
  tuning.mostEarnedSpin = manyCores ? 2ms : 0ms;
  tuning.waitSpin = manyCores ? 5ms : tuning.spin;
  return tuning;
}

}  // namespace detail::transceiver

StagingLimit stagingLimit(CacheSpec const& spec, Memory memory, TransceiverOptions const& options) {
  auto const tuning = detail::transceiver::Tuning::choose(spec, memory, options);
  return {.hostBytes = tuning.tableBytes + 2 * tuning.chunkBytes * tuning.hostSlots.total(),
          .gpuBytes = tuning.tableBytes + 2 * tuning.chunkBytes * tuning.gpuSlots.total()};
}

}  // namespace kvferry
