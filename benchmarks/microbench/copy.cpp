// The copy primitive on one thread or one stream, against a contiguous copy in the same run.

#include "kvferry/detail/copy.hpp"

#include <functional>

#include "benchmarks.hpp"
#include "kvferry/detail/allocation.hpp"
#include "kvferry/detail/fail.hpp"
#include "request.hpp"

namespace kvferry::benchmarks {
namespace {

using namespace detail;

/// Llama-3.1-8B.
constexpr std::uint32_t kLayers = 32;
constexpr std::uint32_t kHeads = 8;
constexpr std::uint32_t kHeadSize = 128;

struct PoolConfig {
  std::uint32_t tp = 1;
  std::uint32_t blockSize = 16;
  MemoryOrder order = MemoryOrder::TokenMajor;
};

constexpr PoolConfig kWide{};
constexpr PoolConfig kNarrow{.tp = 8, .blockSize = 1};

/// Rank 0's pool over all of an allocation, and a request in it.
struct ShuffledPool {
  ShuffledPool(Allocation const& memory, PoolConfig shape, std::uint32_t seed, Tokens tokens = 0) {
    auto const spec = CacheSpec::attention(kLayers, kHeads, kHeadSize, KvDtype::Bf16);
    Topology const topology{.tp = shape.tp};
    auto const count =
        static_cast<std::uint32_t>(memory.size() / poolBytes(spec, topology, 0, {shape.order, shape.blockSize, {1}}));
    layout = layOutPool(spec, topology, 0, {shape.order, shape.blockSize, {count}}, memory.memory(), memory.data());
    blocks = shuffledRequest(layout, tokens != 0 ? tokens : Tokens{count} * shape.blockSize, seed);
  }

  Paged paged() const { return {&layout, &blocks}; }

  Layout layout;
  Blocks blocks;
};

class CopyBenchmark {
 public:
  CopyBenchmark(Memory memory, Bytes size)
      : memory_(memory),
        source_(Allocation::plain(memory, size)),
        destination_(Allocation::plain(memory, size)),
        chunk_(Allocation::plain(Memory::host(), memory.isCuda() ? 8_MiB : 512_KiB, memory)),
        copier_(Copier::create(memory)) {
    std::vector<std::uint32_t> noise(1_MiB + 1);
    std::generate(noise.begin(), noise.end(), std::mt19937(1));
    Bytes const step = noise.size() * sizeof(noise[0]);
    for (Bytes at = 0; at < size; at += step) {
      copyBytes(source_->data() + at, memory, noise.data(), Memory::host(), std::min(step, size - at));
    }
  }

  void run() {
    fmt::print("{} in {} memory, the median of {} rounds\n", formatBytes(source_->size()), memory_.toString(), kRounds);
    fmt::print("{:48}{:>10}{:>8}\n", "", "GB/s", "ratio");
    contiguous("Contiguous", *source_, *destination_);
    direct("32 KiB fragments", kWide, kWide);
    direct("256 B fragments", kNarrow, kNarrow);
    direct("TP 1 to TP 2", kWide, {.tp = 2});
    direct("Head-major to token-major", {.order = MemoryOrder::HeadMajor}, kWide);
    direct("Token-major to K then V in the cell", kWide, {.order = MemoryOrder::PartsInCell});
    direct("16 to 64 tokens a block", kWide, {.blockSize = 64});
    direct("32 KiB fragments, with the checksum", kWide, kWide, true);
    for (bool const packs : {true, false}) staged(packs);
    latency();
  }

 private:
  static constexpr int kRounds = 5;

  void report(std::string_view name, Bytes bytes, std::function<void()> const& action) {
    double const speed = static_cast<double>(bytes) / medianSeconds(kRounds, action) / 1e9;
    if (ceiling_ == 0) ceiling_ = speed;
    fmt::print("{:48}{:10.1f}{:8.2f}\n", name, speed, speed / ceiling_);
  }

  /// Sets the ceiling for the lines that follow.
  void contiguous(std::string_view name, Allocation const& from, Allocation const& to) {
    ceiling_ = 0;
    report(name, from.size(), [&] { copyBytes(to.data(), to.memory(), from.data(), from.memory(), from.size()); });
  }

  void direct(std::string_view name, PoolConfig sourceShape, PoolConfig destinationShape, bool checksum = false) {
    ShuffledPool const from(*source_, sourceShape, 1);
    ShuffledPool const to(*destination_, destinationShape, 2, from.blocks.tokens);
    auto const boxes = heldBoxes(to.layout, to.blocks);
    fillBytes(destination_->data(), memory_, {}, destination_->size());
    report(name, bytesOf(to.layout.spec, boxes), [&] { copier_->run({boxes, from.paged(), to.paged(), checksum}); });
    if (copier_->run({boxes, from.paged(), Nowhere{}, true}) != copier_->run({boxes, to.paged(), Nowhere{}, true})) {
      fail(ErrorCode::Corrupt, "'{}' copied wrong bytes", name);
    }
  }

  /// One side of the staged path, with a host chunk.
  void staged(bool packs) {
    std::string_view const verb = packs ? "Pack" : "Unpack";
    if (memory_.isCuda()) {
      auto const pinned = Allocation::plain(Memory::host(), source_->size(), memory_);
      contiguous(packs ? "Contiguous, to pinned memory" : "Contiguous, from pinned memory", packs ? *source_ : *pinned,
                 packs ? *pinned : *destination_);
    }
    for (unsigned const sms : memory_.isCuda() ? std::vector{2U, 4U, 8U} : std::vector{0U}) {
      auto const suffix = sms != 0 ? fmt::format(", {} SMs", sms) : "";
      chunks(fmt::format("{} 32 KiB fragments{}", verb, suffix), kWide, packs, false, sms);
      chunks(fmt::format("{} 256 B fragments{}", verb, suffix), kNarrow, packs, false, sms);
      chunks(fmt::format("{} head-major{}", verb, suffix), {.order = MemoryOrder::HeadMajor}, packs, false, sms);
      chunks(fmt::format("{} with the checksum{}", verb, suffix), kWide, packs, true, sms);
    }
  }

  void chunks(std::string_view name, PoolConfig shape, bool packs, bool checksum, unsigned sms) {
    ShuffledPool const pool(packs ? *source_ : *destination_, shape, 1);
    auto const boxes = heldBoxes(pool.layout, pool.blocks);
    std::vector<Tokens> const ready(kLayers, pool.blocks.tokens);
    Side const paged = pool.paged();
    Side const dense = Dense{chunk_->data()};
    report(name, bytesOf(pool.layout.spec, boxes), [&] {
      Cutter cutter(pool.layout, pool.blocks.tokens, boxes);
      std::vector<Box> piece;
      std::size_t pending = 0;
      for (; cutter.next(chunk_->size(), ready, piece) != 0; ++pending) {
        copier_->add({piece, packs ? paged : dense, packs ? dense : paged, checksum}, 0, sms);
        copier_->flush();
      }
      while (pending != 0) pending -= copier_->poll() ? 1 : 0;
    });
  }

  void latency() {
    constexpr int kRepeats = 501;
    ShuffledPool const from(*source_, kWide, 1, kWide.blockSize);
    ShuffledPool const to(*destination_, kWide, 2, kWide.blockSize);
    auto const boxes = heldBoxes(to.layout, to.blocks);
    Bytes const size = bytesOf(to.layout.spec, boxes);
    double const plain =
        medianSeconds(kRepeats, [&] { copyBytes(destination_->data(), memory_, source_->data(), memory_, size); });
    double const paged = medianSeconds(kRepeats, [&] {
      copier_->add({boxes, from.paged(), to.paged()}, 0);
      copier_->flush();
      while (!copier_->poll()) {
      }
    });
    fmt::print("\nOne block of {}: {:.1f} us, and {:.1f} us if contiguous\n", formatBytes(size), paged * 1e6,
               plain * 1e6);
  }

  Memory memory_;
  std::shared_ptr<Allocation> source_;
  std::shared_ptr<Allocation> destination_;
  std::shared_ptr<Allocation> chunk_;
  std::unique_ptr<Copier> copier_;
  double ceiling_ = 0;
};

}  // namespace

void copy(Memory memory, Bytes size) {
  if (size == 0 || size % 8_MiB != 0) fail(ErrorCode::InvalidArgument, "--size must be a multiple of 8MiB");
  CopyBenchmark(memory, size).run();
}

}  // namespace kvferry::benchmarks
