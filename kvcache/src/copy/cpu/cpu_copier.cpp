#include <numeric>

#include <deque>
#include <memory_resource>
#include "copy/copiers.hpp"
#include "copy/cpu/row_walker.hpp"

namespace kvferry::detail::kvcache {
namespace {

/// A smaller copy is better left in the cache.
constexpr Bytes kStreamingBytes = 128_KiB;

/// Streaming pays only for whole lines, so it needs runs that are aligned or long.
bool suitsStreaming(CopyRow const& row) {
  auto const& shape = row.shape;
  Strides const& to = shape.destination.strides;
  bool const headsAdjoin = shape.source.strides.head == shape.cellBytes && to.head == shape.cellBytes;
  Bytes const run = headsAdjoin ? Bytes{shape.cellBytes} * shape.heads : shape.cellBytes;
  Bytes const addresses =
      reinterpret_cast<std::uintptr_t>(row.destination) | to.block | to.token | (headsAdjoin ? run : run | to.head);
  return addresses % kLine == 0 || run >= 8 * kLine;
}

template <class Lines>
void walk(RowTask const& task, Store store) {
  if (store == Store::None) {
    RowWalker<Lines, Store::None>(task).run();
  } else if (store == Store::Cached) {
    RowWalker<Lines, Store::Cached>(task).run();
  } else {
    RowWalker<Lines, Store::Streaming>(task).run();
  }
}

struct Routines {
  void (*walk)(RowTask const&, Store);
  void (*fence)();
};

// Flattening compiles the whole walk for the instruction set, with no calls left in it.
[[gnu::flatten]] void walkPortable(RowTask const& task, Store store) { walk<PortableLines>(task, store); }

#ifdef __x86_64__
[[gnu::flatten, gnu::target("avx2")]] void walkAvx2(RowTask const& task, Store store) { walk<Avx2Lines>(task, store); }

[[gnu::flatten, gnu::target("avx512f")]] void walkAvx512(RowTask const& task, Store store) {
  walk<Avx512Lines>(task, store);
}
#endif

Routines routinesFor([[maybe_unused]] InstructionSet instructions) {
#ifdef __x86_64__
  if (instructions == InstructionSet::Avx512) return {walkAvx512, Avx512Lines::fence};
  if (instructions == InstructionSet::Avx2) return {walkAvx2, Avx2Lines::fence};
#endif
  return {walkPortable, PortableLines::fence};
}

class CpuCopier final : public Copier {
 public:
  explicit CpuCopier(InstructionSet instructions) : routines_(routinesFor(instructions)) {}

  bool hasRoom() override { return true; }
  void add(Copy const& copy, std::uint64_t cookie, unsigned /*maxSms*/) override {
    done_.push_back({cookie, copyNow(copy)});
  }
  void flush() override {}

  std::optional<Done> poll() override {
    if (done_.empty()) return std::nullopt;
    Done const oldest = done_.front();
    done_.pop_front();
    return oldest;
  }

 private:
  std::uint64_t copyNow(Copy const& copy) const {
    CacheSpec const& spec = specOf(copy);
    bool const toPool = std::holds_alternative<Paged>(copy.destination);
    bool const streams = toPool && bytesOf(spec, copy.boxes) >= kStreamingBytes;
    Store const plain = std::holds_alternative<Nowhere>(copy.destination) ? Store::None : Store::Cached;
    Sums sums;
    Bytes denseOffset = 0;
    for (auto const& box : copy.boxes) {
      BoxRows const rows(copy, box, denseOffset, {0, box.tokens.count()});
      for (std::uint32_t layer = box.layers.begin; layer < box.layers.end; ++layer) {
        RowTask const task{.row = rows.row(layer),
                           .sourceIds = rows.sourceIds().data(),
                           .destinationIds = rows.destinationIds().data(),
                           .toPool = toPool,
                           .sums = copy.checksum ? &sums : nullptr,
                           .rowKey = checksum::rowKey(checksum::partKey(box.group, box.part), layer)};
        routines_.walk(task, streams && suitsStreaming(task.row) ? Store::Streaming : plain);
      }
      denseOffset += bytesOf(spec, box);
    }
    if (streams) routines_.fence();
    return std::accumulate(sums.lanes.begin(), sums.lanes.end(), sums.rest);
  }

  Routines routines_;
  std::pmr::unsynchronized_pool_resource pool_;  ///< Recycles the queue's nodes, so a steady flow allocates nothing.
  std::pmr::deque<Done> done_{&pool_};
};

}  // namespace

std::vector<InstructionSet> instructionSets() {
  std::vector sets{InstructionSet::Portable};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) sets.push_back(InstructionSet::Avx2);
  if (__builtin_cpu_supports("avx512f")) sets.push_back(InstructionSet::Avx512);
#endif
  return sets;
}

std::unique_ptr<Copier> makeCpuCopier(InstructionSet instructions) { return std::make_unique<CpuCopier>(instructions); }

}  // namespace kvferry::detail::kvcache
