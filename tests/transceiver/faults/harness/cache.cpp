#include "transceiver/faults/harness/cache.hpp"

#include "support/compressible.hpp"
#include "support/nodes.hpp"
#include "transceiver/faults/harness/gpu.hpp"

namespace kvferry::test {
namespace {

using detail::copyBytes;

std::uint64_t patternOf(std::string const& id) { return std::hash<std::string>()(id); }

}  // namespace

WatchedCache::WatchedCache(Setup const& setup)
    : pool_(smallSpec(), {.blocks = setup.blocks, .order = setup.order, .memory = setup.memory}),
      layout_(pool_.layout()),
      compressible_(setup.compressible),
      freeBlocks_(setup.blocks) {
  if (setup.storage != Storage::Pool) moveToTensors(setup.storage);
}

bool WatchedCache::compresses(std::string const& id) const { return compressible_ && patternOf(id) % 8 != 0; }

void WatchedCache::moveToTensors(Storage storage) {
  auto& group = layout_.groups[0];
  auto const parts = layout_.spec.groups[0].parts.size();
  for (std::size_t i = 0; i < group.regions.size(); ++i) {
    auto& region = group.regions[i];
    Bytes const size = region.blockStride * group.blocks;
    if (i % parts == 0) tensors_.push_back(allocateTensor(storage, parts * size));
    mirrors_.push_back({static_cast<std::byte*>(region.base), tensors_.back().get() + i % parts * size, size});
    region.base = mirrors_.back().tensor;
  }
  layout_.owner.reset();
  copyToTensors();
}

void WatchedCache::copyToTensors() const {
  for (auto const& each : mirrors_) copyBytes(each.tensor, layout_.memory, each.pool, layout_.memory, each.size);
}

void WatchedCache::copyFromTensors() const {
  for (auto const& each : mirrors_) copyBytes(each.pool, layout_.memory, each.tensor, layout_.memory, each.size);
}

std::optional<Blocks> WatchedCache::allocate(Tokens tokens) {
  auto const blockSize = layout_.groups[0].blockSize;
  std::size_t const needed = (tokens + blockSize - 1) / blockSize;
  for (; freeBlocks_ < needed && !retired_.empty(); retired_.pop_front()) {
    if (auto const kept = pool_.isPoisoned(retired_.front()); !kept) strayWrite_ = kept.message();
    pool_.release(retired_.front());
    freeBlocks_ += retired_.front().tables[0].ids.size();
  }
  if (freeBlocks_ < needed) return std::nullopt;
  freeBlocks_ -= needed;
  return pool_.allocate(tokens);
}

void WatchedCache::retire(Blocks blocks) {
  pool_.poison(blocks);
  copyToTensors();
  retired_.push_back(std::move(blocks));
}

After WatchedCache::write(Blocks const& blocks, std::string const& id, Selection const& selection, Blocker blocker) {
  auto const pattern = patternOf(id);
  if (compresses(id)) {
    pool_.forEachCell(blocks, selection, [&](Bytes at, Bytes size, Cell const& cell) {
      writeCompressible(pool_.data() + at, size, pattern, cell);
    });
  } else {
    pool_.fill(blocks, pattern, selection);
  }
  copyToTensors();
  if (blocker == Blocker::None) return {};
  if (!image_) image_ = detail::Allocation::plain(layout_.memory, pool_.size());
  copyBytes(image_->data(), layout_.memory, pool_.data(), layout_.memory, pool_.size());
  pool_.poison(blocks);
  return queue(blocker, Work::Restore);
}

After WatchedCache::block(Blocker blocker, bool wipes) {
  return blocker == Blocker::None ? After() : queue(blocker, wipes ? Work::Wipe : Work::None);
}

After WatchedCache::queue(Blocker blocker, Work work) {
  if (blocker == Blocker::Condition) {
    hostWork_ = work;
    return After::condition([open = open_] { return open->load(); });
  }
  auto const gpu = layout_.memory;
  if (stream_.get() == nullptr) stream_ = detail::cuda::Stream(gpu);
  blockStream(stream_.get(), open_);
  if (work == Work::Wipe) detail::cuda::fillAsync(pool_.data(), TestPool::kPoison, pool_.size(), gpu, stream_.get());
  if (work == Work::Restore) detail::cuda::copyAsync(pool_.data(), image_->data(), pool_.size(), gpu, stream_.get());
  if (blocker == Blocker::Stream) return stream_.get();
  events_.emplace_back(gpu).record(stream_.get());
  return events_.back().get();
}

void WatchedCache::unblock() {
  auto const memory = layout_.memory;
  auto const work = std::exchange(hostWork_, Work::None);
  if (work == Work::Wipe) detail::fillBytes(pool_.data(), memory, TestPool::kPoison, pool_.size());
  if (work == Work::Restore) copyBytes(pool_.data(), memory, image_->data(), memory, pool_.size());
  std::exchange(open_, std::make_shared<std::atomic<bool>>(false))->store(true);
  if (stream_.get() != nullptr) stream_.synchronize();
}

std::string WatchedCache::check(Blocks const& blocks, std::string const& id, Selection const& selection) {
  copyFromTensors();
  auto const pattern = patternOf(id);
  if (!compresses(id)) {
    auto const result = pool_.holds(blocks, pattern, selection);
    return result ? "" : result.message();
  }
  std::vector<std::byte> expected;
  std::size_t wrong = 0;
  pool_.forEachCell(blocks, selection, [&](Bytes at, Bytes size, Cell const& cell) {
    expected.resize(size);
    writeCompressible(expected.data(), size, pattern, cell);
    if (std::memcmp(expected.data(), pool_.data() + at, size) != 0) ++wrong;
  });
  return wrong == 0 ? "" : std::to_string(wrong) + " cells are wrong";
}

std::string WatchedCache::checkAllBut(std::vector<Blocks> const& inUse) {
  if (!strayWrite_.empty()) return "blocks were written after their transfer had ended: " + strayWrite_;
  copyFromTensors();
  auto const result = pool_.isPoisonOutside(inUse);
  return result ? "" : result.message();
}

}  // namespace kvferry::test
