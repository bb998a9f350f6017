#include "manager/block_mover.hpp"

#include <algorithm>
#include <thread>
#include <tuple>

#include "kvferry/detail/allocation.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/gate.hpp"

namespace kvferry::detail::kvcache {
namespace {

/// Keeps a copy's tokens far below kMaxTokens at any block size.
constexpr std::size_t kMaxBlocksInCopy = 4096;

/// These fill PCIe, and more would only keep the engine waiting.
constexpr unsigned kPcieSms = 8;

/// The caller's work gives no wake-up, so it is polled: without pause at first, and then in naps.
constexpr Duration kSpin = std::chrono::milliseconds(100);
constexpr Duration kNap = std::chrono::microseconds(100);

/// The same memory with no windows, state, pooling or CP, so that any list of a group's blocks reads as one request.
Layout flattened(Layout layout) {
  for (auto& group : layout.spec.groups) {
    group.retention = Retention::All;
    group.window = group.sinkTokens = 0;
    group.tokensPerCell = 1;
    group.chunked = false;
  }
  layout.rank /= layout.topology.cp;
  layout.topology.cp = 1;
  layout.topology.cpInterleave = 0;
  return layout;
}

Layout allocateHostTier(Layout const& pool, PoolShape shape) {
  if (std::all_of(shape.blocks.begin(), shape.blocks.end(), [](std::uint32_t count) { return count == 0; })) return {};
  // A layout needs a block in every group, even in those that are never evicted.
  for (auto& count : shape.blocks) count = std::max(count, 1U);
  auto memory = Allocation::plain(Memory::host(), poolBytes(pool.spec, pool.topology, pool.rank, shape), pool.memory);
  Layout layout = layOutPool(pool.spec, pool.topology, pool.rank, shape, Memory::host(), memory->data());
  layout.owner = std::move(memory);
  return flattened(std::move(layout));
}

/// A pool whose strides are all 0, so that each of its cells is the same cell of zeros.
Layout allocateZeros(Layout layout) {
  auto cell = Allocation::plain(layout.memory, largestCell(layout.spec));
  fillBytes(cell->data(), layout.memory, std::byte{0}, cell->size());
  for (auto& group : layout.groups) std::ranges::fill(group.regions, Region{.base = cell->data()});
  layout.owner = std::move(cell);
  return layout;
}

void waitFor(After const& after, Memory memory, Duration timeout) {
  auto const gate = Gate::capture(after, memory);
  for (auto const start = Clock::now(); gate && !gate->isOpen();) {
    auto const waited = Clock::now() - start;
    if (waited > timeout) {
      fail(ErrorCode::Timeout, "the work queued before it did not finish within {}", formatDuration(timeout));
    }
    waited < kSpin ? std::this_thread::yield() : std::this_thread::sleep_for(kNap);
  }
}

/// Sorts by group, and keeps only the last move to each block: those of one copy run in no order.
void sortAndDeduplicate(std::vector<BlockMove>& moves) {
  auto const destination = [](BlockMove const& move) { return std::tuple(move.group, move.to); };
  std::reverse(moves.begin(), moves.end());
  std::ranges::stable_sort(moves, {}, destination);
  moves.erase(std::ranges::unique(moves, {}, destination).begin(), moves.end());
}

}  // namespace

BlockMover::BlockMover(Layout const& pool, PoolShape hostTier)
    : pool_(flattened(pool)),
      hostTier_(allocateHostTier(pool, std::move(hostTier))),
      zeros_(allocateZeros(pool_)),
      shard_(Shard::of(pool.spec, pool.topology, pool.rank)),
      copier_(Copier::create(pool.memory, Copier::Tables::Short)),
      engine_(pool.memory.isCuda() && hostTier_.owner ? CopyEngine::create(pool.memory) : nullptr) {}

void BlockMover::run(BlockMoves moves, After const& after, Duration timeout) {
  waitFor(after, pool_.memory, timeout);
  copy(moves.evictions, pool_, hostTier_);
  copy(moves.restores, hostTier_, pool_);
  copy(moves.clones, pool_, pool_);
  copy(moves.zeroings, zeros_, pool_);
}

void BlockMover::copy(std::vector<BlockMove>& moves, Layout const& from, Layout const& to) {
  sortAndDeduplicate(moves);
  for (std::span<BlockMove const> rest = moves; !rest.empty();) {
    std::size_t count = 1;
    while (count < std::min(rest.size(), kMaxBlocksInCopy) && rest[count].group == rest[0].group) ++count;
    copyInGroup(rest.first(count), from, to);
    rest = rest.subspan(count);
  }
}

void BlockMover::copyInGroup(std::span<BlockMove const> moves, Layout const& from, Layout const& to) {
  std::uint32_t const group = moves[0].group;
  auto const& held = shard_.groups[group];
  if (held.layers.empty()) return;

  auto const tokens = static_cast<std::uint32_t>(moves.size() * pool_.groups[group].blockSize);
  Blocks source{.tokens = tokens, .tables = std::vector<BlockTable>(pool_.groups.size())};
  Blocks destination = source;
  for (auto const& move : moves) {
    source.tables[group].ids.push_back(move.from);
    destination.tables[group].ids.push_back(move.to);
  }
  std::vector<Box> boxes;
  boxes.reserve(held.heads.size());
  for (std::uint32_t part = 0; part < held.heads.size(); ++part) {
    boxes.push_back({group, part, held.layers, held.heads[part], {.end = tokens}});
  }
  Copy const copy{.boxes = boxes, .source = Paged{&from, &source}, .destination = Paged{&to, &destination}};
  if (from.memory == to.memory) {
    copier_->run(copy);
  } else if (!copyWithoutSms(copy)) {
    copier_->run(copy, kPcieSms);
  }
}

bool BlockMover::copyWithoutSms(Copy const& copy) {
  auto const pitched = engine_ ? listPitched(copy, CopyEngine::calls()) : std::vector<PitchedCopy>();
  if (pitched.empty()) return false;
  try {
    bool const accepted = engine_->add(pitched);
    while (!engine_->poll()) std::this_thread::yield();
    if (!accepted) engine_.reset();
    return accepted;
  } catch (...) {
    engine_.reset();
    throw;
  }
}

}  // namespace kvferry::detail::kvcache
