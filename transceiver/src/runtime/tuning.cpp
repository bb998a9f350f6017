#include "runtime/tuning.hpp"

#include <algorithm>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/system.hpp"

namespace kvferry {
namespace detail::transceiver {
namespace {

using namespace std::chrono_literals;

constexpr unsigned kMaxLanes = 64;
constexpr Bytes kDefaultLimit = 256_MiB;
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
  auto const* staged = firstStagedPath(options.path);
  if (staged != nullptr && staged->slots == SlotMemory::Gpu && !memory.isCuda()) {
    fail(ErrorCode::InvalidArgument, "the path {} needs a cache on a GPU, and this one is on the host",
         toString(options.path));
  }
}

unsigned defaultLanes(Memory memory, StagedPath const* staged) {
  if (staged == nullptr && memory.isCuda()) return 1;
  if (staged != nullptr && staged->lanes) return *staged->lanes;
  // A GPU's host also runs the engine's threads and the kernel's network work, so it gives us half its cores.
  return std::clamp(memory.isCuda() ? usableCores() / 2 : usableCores(), 1U, 8U);
}

/// A host's chunks in flight should stay in its caches between copy and send. A GPU chunk should outweigh a launch.
Bytes defaultChunk(Memory memory) { return memory.isCuda() ? 2_MiB : 512_KiB; }

/// Chunks in flight that keep one peer's lanes busy.
std::size_t defaultWindow(unsigned lanes, Memory memory) { return std::max((memory.isCuda() ? 4 : 2) * lanes, 8U); }

void chooseStaging(Tuning& tuning, Bytes cell, Memory memory, TransceiverOptions const& options, bool gpuSlotsHelp) {
  auto const& staged = *tuning.staged;
  // Chunks shrink to fit staging that the caller has sized. A cap on the fallback alone leaves the default slots.
  auto const given = options.stagingBytes ? std::max(*options.stagingBytes, options.fallbackBytes.value_or(0)) : 0;
  auto chunk = staged.chunkBytes.value_or(defaultChunk(memory));
  if (given != 0) chunk = std::min(chunk, std::max(kSmallestChunk, given / 8 / kSmallestChunk * kSmallestChunk));
  chunk = options.chunkBytes.value_or(std::max(chunk, cell + ChunkCipher::kOverhead));
  if (chunk < cell) {
    fail(ErrorCode::InvalidArgument, "a chunk of {} cannot hold one of this model's cells, of {}", formatBytes(chunk),
         formatBytes(cell));
  }
  tuning.chunkBytes = chunk;

  // A lone peer gets two thirds of all slots, so those are allocated at start-up, and the rest when more peers come.
  bool const both = gpuSlotsHelp && staged.slots == SlotMemory::Either;
  auto const pair = 2 * chunk;
  auto wanted = staged.window.value_or(defaultWindow(tuning.lanes, memory)) * 3 / 2;
  if (both) wanted += wanted / 3;
  auto const room = kDefaultLimit - (both ? 0 : tuning.tableBytes);
  wanted = std::clamp<std::size_t>(wanted, 1, std::max<Bytes>(1, room / pair));

  SlotCounts all;
  all.preallocated = options.stagingBytes ? *options.stagingBytes / pair : wanted - wanted / 3;
  all.fallback = options.fallbackBytes   ? *options.fallbackBytes / pair
                 : all.preallocated == 0 ? wanted
                                         : all.preallocated / 2;
  if (!options.stagingBytes && !options.fallbackBytes) all.fallback = wanted / 3;
  if (all.total() == 0 || (options.stagingBytes.value_or(0) != 0 && all.preallocated == 0)) {
    fail(ErrorCode::InvalidArgument, "staging needs room for a chunk in each direction, which is {}",
         formatBytes(pair));
  }

  if (staged.slots == SlotMemory::Gpu) {
    tuning.gpuSlots = all;
    return;
  }
  // A quarter goes to the GPU, unless that is too few to overlap anything.
  if (auto const quarter = all.total() / 4; both && quarter >= 2) {
    // Rounded up, so that a lone peer's first transfer allocates nothing, unless that takes the host's only slot.
    auto const preallocated = std::min({(all.preallocated + 3) / 4, all.preallocated / 2, quarter});
    tuning.gpuSlots = {preallocated, quarter - preallocated};
  }
  tuning.hostSlots = {all.preallocated - tuning.gpuSlots.preallocated, all.fallback - tuning.gpuSlots.fallback};
}

}  // namespace

Tuning Tuning::choose(CacheSpec const& spec, Memory memory, TransceiverOptions const& options, bool gpuSlotsHelp) {
  validate(memory, options);
  Tuning tuning{.staged = firstStagedPath(options.path)};
  tuning.lanes = options.lanes.value_or(defaultLanes(memory, tuning.staged));
  tuning.mapsPools = options.path == Path::Auto || options.path == Path::Direct;
  for (unsigned lane = 0; lane < tuning.lanes && memory.isCuda(); ++lane) {
    tuning.tableBytes += Copier::bytesOnGpu(tuning.tablesOf(lane));
  }
  if (tuning.staged != nullptr)
    chooseStaging(tuning, largestCell(spec), memory, options, gpuSlotsHelp && memory.isCuda());

  // Four SMs fill PCIe, and the lanes share it.
  auto const capped = [&](unsigned sms) { return std::min(sms, options.maxSms.value_or(sms)); };
  tuning.hostSlotSms = capped(tuning.lanes >= 4 ? 2 : 4);
  tuning.gpuSlotSms = capped(16);
  tuning.pcieSms = capped(8);
  tuning.directSms = options.maxSms.value_or(0);
  // Across a link SMs mostly wait, and the engine's kernels behind them. These keep 1.5 MiB of reads in flight.
  tuning.peerGpuSms = options.maxSms.value_or(24);

  // On few cores threads wait longer for each other's turns, and yielding to one costs less than waking it.
  bool const manyCores = usableCores() >= kManyCores;
  tuning.spin = manyCores ? 50us : 300us;
  if (manyCores && memory.isCuda()) tuning.directSpin = 20ms;
  return tuning;
}

}  // namespace detail::transceiver

StagingLimit stagingLimit(CacheSpec const& spec, Memory memory, TransceiverOptions const& options) {
  // Whether UCX can use GPU slots is known only once it runs, so this allows for both answers.
  StagingLimit limit;
  for (bool const gpuSlotsHelp : {false, true}) {
    auto const tuning = detail::transceiver::Tuning::choose(spec, memory, options, gpuSlotsHelp);
    limit.hostBytes = std::max(limit.hostBytes, tuning.tableBytes + 2 * tuning.chunkBytes * tuning.hostSlots.total());
    limit.gpuBytes = std::max(limit.gpuBytes, tuning.tableBytes + 2 * tuning.chunkBytes * tuning.gpuSlots.total());
  }
  return limit;
}

}  // namespace kvferry
