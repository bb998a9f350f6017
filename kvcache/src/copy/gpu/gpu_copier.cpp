#include <algorithm>
#include <array>
#include <thread>

#include <deque>
#include <memory_resource>
#include "codec/encoded_side.hpp"
#include "copy/gpu/batch.hpp"
#include "copy/gpu/device.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/rounding.hpp"

namespace kvferry::detail::kvcache::gpu {
namespace {

class GpuCopier final : public Copier {
 public:
  explicit GpuCopier(std::unique_ptr<CopyDevice> device)
      : device_(std::move(device)), tableBytes_(device_->tables().size() / kTables) {}

  bool hasRoom() override {
    collect();
    return pending_.size() < kCopies && (batch_.isOpen() || freeTable() != kTables);
  }

  void add(Copy const& copy, std::uint64_t cookie, unsigned maxSms) override {
    if (pending_.size() == kCopies) {
      flush();
      waitUntil([&] { return pending_.size() < kCopies; });
    }
    batch_.forgetSlices();
    auto const encoded = codec::EncodedSide::of(copy);
    bool const runs = !copy.boxes.empty() && !(encoded && encoded->hasWrongLength());
    if (runs) addBoxes(copy, encoded, maxSms);
    bool const summed = runs && copy.checksum;
    pending_.push_back({cookie, launches_ + (batch_.isOpen() ? 1 : 0), nextSum_, summed, encoded});
    nextSum_ = (nextSum_ + kSumsInCopy) % kSums;
    if (summed || (runs && encoded) || sumCount_ != 0) sumCount_ += kSumsInCopy;
  }

  void flush() override {
    if (!batch_.isOpen()) return;
    Launch launch = batch_.close();
    launch.number = ++launches_;
    launch.firstSum = (nextSum_ + kSums - sumCount_) % kSums;
    launch.sumCount = std::exchange(sumCount_, 0);
    if (launch.tableBytes > kInlineTableBytes) busyUntil_[table_] = launch.number;
    device_->launch(launch, tableAt(table_).data(), maxSms_);
  }

  std::optional<Done> poll() override {
    if (done_.empty()) collect();
    if (done_.empty()) return std::nullopt;
    Done const oldest = done_.front();
    done_.pop_front();
    return oldest;
  }

  std::uint64_t launches() const override { return launches_; }

 private:
  struct Pending {
    std::uint64_t cookie;
    std::uint64_t launch;  ///< The last that has a part of it.
    std::uint32_t firstSum;
    bool summed;
    std::optional<codec::EncodedSide> encoded;
  };

  void addBoxes(Copy const& copy, std::optional<codec::EncodedSide> const& encoded, unsigned maxSms) {
    auto const& spec = specOf(copy);
    Bytes denseOffset = 0;
    Bytes entryBytes = 0;
    for (auto const& box : copy.boxes) {
      auto const values = encoded ? codec::valuesOf(spec.groups[box.group].parts[box.part]) : codec::Values::None;
      if (!encoded || values == codec::Values::None) {
        addBox(copy, box, denseOffset, {}, maxSms);
        denseOffset += bytesOf(spec, box);
        continue;
      }
      auto const& shape = encoded->shape;
      auto const padding = shape.tilesOffset() - shape.plainBytes - shape.tiles * codec::kEntryBytes;
      BoxCoding const coded{.coding = {values, nextSum_ + 1, encoded->data + shape.tilesOffset(), encoded->tileRoom(),
                                       static_cast<std::uint16_t>(padding), encoded->decodes},
                            .entries = encoded->data + shape.plainBytes + entryBytes,
                            .layerStride = divideUp(bytesOf(spec, box) / box.layers.size(), Bytes{codec::kTileBytes}) *
                                           codec::kEntryBytes};
      Copy bare = copy;
      (encoded->decodes ? bare.source : bare.destination) = Dense{};
      addBox(bare, box, 0, coded, maxSms);
      entryBytes += coded.layerStride * box.layers.size();
    }
  }

  /// Splits the box by tokens where its block tables would not fit a launch, and by layers where a launch is full.
  void addBox(Copy const& copy, Box const& box, Bytes denseOffset, BoxCoding const& coded, unsigned maxSms) {
    Bytes const tokenBytes = Bytes{specOf(copy).groups[box.group].parts[box.part].cellBytes} * box.heads.size();
    std::uint32_t const unit = coded.entries != nullptr ? codec::tokensInWholeTiles(tokenBytes) : 1;
    std::uint32_t const count = box.tokens.count();
    std::uint32_t step = count;
    for (std::uint32_t done = 0; done < count;) {
      Range const tokens{done, done + std::min(step, count - done)};
      BoxRows const rows(copy, box, denseOffset, tokens);
      if (!LaunchBatch::canHold(rows, box.layers.begin, tableBytes_)) {
        if (tokens.size() <= unit) fail(ErrorCode::Unsupported, "one token of one layer is too large to copy on a GPU");
        step = divideUp(tokens.size(), 2 * unit) * unit;
        continue;
      }
      auto part = coded;
      if (part.entries != nullptr) part.entries += done * tokenBytes / codec::kTileBytes * codec::kEntryBytes;
      for (Range layers = box.layers; !layers.empty();) {
        join(maxSms);
        layers.begin += batch_.append(box, rows, layers, copy.checksum ? nextSum_ : kNoSum, part);
        if (!layers.empty()) flush();
      }
      done = tokens.end;
    }
  }

  void join(unsigned maxSms) {
    if (batch_.isOpen()) {
      maxSms_ = maxSms == 0 || maxSms_ == 0 ? 0 : std::max(maxSms_, maxSms);
      return;
    }
    waitUntil([&] { return freeTable() != kTables; });
    table_ = freeTable();
    batch_.open(tableAt(table_));
    maxSms_ = maxSms;
  }

  std::span<std::byte> tableAt(std::size_t index) {
    return device_->tables().subspan(index * tableBytes_, tableBytes_);
  }

  /// kTables if there is none.
  std::size_t freeTable() const {
    auto const isFree = [&](std::uint64_t launch) { return launch <= finished_; };
    return std::find_if(busyUntil_.begin(), busyUntil_.end(), isFree) - busyUntil_.begin();
  }

  void collect() {
    if (finished_ != launches_) finished_ = device_->finished();
    for (; !pending_.empty() && pending_.front().launch <= finished_; pending_.pop_front()) {
      Pending const& copy = pending_.front();
      done_.push_back({copy.cookie, copy.summed ? device_->sum(copy.firstSum) : 0});
      if (copy.encoded) copy.encoded->settle(device_->sum(copy.firstSum + 1), done_.back());
    }
  }

  template <class Condition>
  void waitUntil(Condition&& condition) {
    for (collect(); !condition(); collect()) std::this_thread::yield();
  }

  std::unique_ptr<CopyDevice> device_;
  std::size_t tableBytes_;
  std::array<std::uint64_t, kTables> busyUntil_{};  ///< The last launch that reads each table.

  LaunchBatch batch_;
  std::size_t table_ = 0;
  unsigned maxSms_ = 0;

  std::uint32_t nextSum_ = 0;
  std::uint32_t sumCount_ = 0;  ///< The slots before nextSum_ that the batch completes.

  std::uint64_t launches_ = 0;
  std::uint64_t finished_ = 0;
  std::pmr::unsynchronized_pool_resource pool_;  ///< Recycles the queues' nodes, so a steady flow allocates nothing.
  std::pmr::deque<Pending> pending_{&pool_};
  std::pmr::deque<Done> done_{&pool_};
};

}  // namespace

std::unique_ptr<Copier> makeCopier(std::unique_ptr<CopyDevice> device) {
  return std::make_unique<GpuCopier>(std::move(device));
}

}  // namespace kvferry::detail::kvcache::gpu
