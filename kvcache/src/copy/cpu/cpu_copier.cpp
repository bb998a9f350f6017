#include <numeric>

#include <deque>
#include <memory_resource>
#include "codec/cpu_tiles.hpp"
#include "codec/encoded_side.hpp"
#include "copy/copiers.hpp"
#include "copy/cpu/row_walker.hpp"
#include "kvferry/detail/rounding.hpp"

namespace kvferry::detail::kvcache {
namespace {

/// A smaller copy is better left in the cache.
constexpr Bytes kStreamingBytes = 128_KiB;

/// The codec works on about this much of a row at a time, gathered where it stays in the cache.
constexpr Bytes kSlabBytes = 64_KiB;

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
    done_.push_back(copyNow(copy));
    done_.back().cookie = cookie;
  }
  void flush() override {}

  std::optional<Done> poll() override {
    if (done_.empty()) return std::nullopt;
    Done const oldest = done_.front();
    done_.pop_front();
    return oldest;
  }

 private:
  /// One copy, while it runs.
  struct Pass {
    Copy const& copy;
    bool toPool = false;
    bool streams = false;
    Sums sums;
  };

  Done copyNow(Copy const& copy) {
    CacheSpec const& spec = specOf(copy);
    auto const encoded = codec::EncodedSide::of(copy);
    if (encoded && encoded->hasWrongLength()) return {.malformed = true};
    std::optional<codec::TileCursor> cursor;
    if (encoded) cursor.emplace(encoded->data, encoded->size, encoded->shape);

    bool const toPool = std::holds_alternative<Paged>(copy.destination);
    Pass pass{copy, toPool, toPool && bytesOf(spec, copy.boxes) >= kStreamingBytes};
    Bytes denseOffset = 0;
    for (auto const& box : copy.boxes) {
      auto const values = cursor ? codec::valuesOf(spec.groups[box.group].parts[box.part]) : codec::Values::None;
      if (cursor && values != codec::Values::None) {
        codeBox(pass, box, values, *cursor);
        continue;
      }
      BoxRows const rows(copy, box, denseOffset, {0, box.tokens.count()});
      for (auto layer = box.layers.begin; layer < box.layers.end; ++layer)
        copyRow(pass, box, layer, rows, rows.row(layer));
      denseOffset += bytesOf(spec, box);
    }
    if (pass.streams) routines_.fence();

    Done done{.checksum = std::accumulate(pass.sums.lanes.begin(), pass.sums.lanes.end(), pass.sums.rest)};
    if (encoded && cursor) {
      if (!toPool) std::fill(cursor->entry, cursor->tiles, std::byte{0});
      encoded->settle(toPool ? cursor->coverage : cursor->written, done);
    }
    return done;
  }

  void copyRow(Pass& pass, Box const& box, std::uint32_t layer, BoxRows const& rows, CopyRow const& row) const {
    RowTask const task{.row = row,
                       .sourceIds = rows.sourceIds().data(),
                       .destinationIds = rows.destinationIds().data(),
                       .toPool = pass.toPool,
                       .sums = pass.copy.checksum ? &pass.sums : nullptr,
                       .rowKey = checksum::rowKey(checksum::partKey(box.group, box.part), layer)};
    Store const plain = row.destination == nullptr ? Store::None : Store::Cached;
    routines_.walk(task, pass.streams && suitsStreaming(row) ? Store::Streaming : plain);
  }

  void codeBox(Pass& pass, Box const& box, codec::Values values, codec::TileCursor& cursor) {
    Bytes const tokenBytes = Bytes{specOf(pass.copy).groups[box.group].parts[box.part].cellBytes} * box.heads.size();
    auto const count = box.tokens.count();
    auto const step = static_cast<std::uint32_t>(
        roundUp(std::max<Bytes>(kSlabBytes / tokenBytes, 1), Bytes{codec::tokensInWholeTiles(tokenBytes)}));
    slab_.resize(std::max<Bytes>(slab_.size(), std::min(step, count) * tokenBytes));
    Copy bare = pass.copy;
    (pass.toPool ? bare.source : bare.destination) = Dense{};
    for (auto layer = box.layers.begin; layer < box.layers.end; ++layer) {
      for (std::uint32_t first = 0; first < count; first += step) {
        Range const tokens{first, std::min(first + step, count)};
        auto const cells = std::span(slab_).first(tokens.size() * tokenBytes);
        BoxRows const rows(bare, box, 0, tokens);
        auto row = rows.row(layer);
        if (pass.toPool) {
          cursor.decode(values, cells);
          row.source = cells.data();
        } else {
          row.destination = cells.data();
        }
        copyRow(pass, box, layer, rows, row);
        if (!pass.toPool) cursor.encode(values, cells);
      }
    }
  }

  std::vector<std::byte> slab_;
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
