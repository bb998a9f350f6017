#include <algorithm>
#include <array>
#include <thread>

#include <deque>
#include <memory_resource>
#include "copy/gpu/batch.hpp"
#include "copy/gpu/device.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::kvcache::gpu {
namespace {

class GpuCopier final : public Copier {
 public:
  explicit GpuCopier(std::unique_ptr<CopyDevice> device)
      : device_(std::move(device)), tableBytes_(device_->tables().size() / kTables) {}

  bool hasRoom() override {
    collect();
    return pending_.size() < kSums && (batch_.isOpen() || freeTable() != kTables);
  }

  void add(Copy const& copy, std::uint64_t cookie, unsigned maxSms) override {
    if (pending_.size() == kSums) {
      flush();
      waitUntil([&] { return pending_.size() < kSums; });
    }
    batch_.forgetSlices();
    Bytes denseOffset = 0;
    for (auto const& box : copy.boxes) {
      addBox(copy, box, denseOffset, maxSms);
      denseOffset += bytesOf(specOf(copy), box);
    }
    bool const summed = copy.checksum && !copy.boxes.empty();
    pending_.push_back({cookie, launches_ + (batch_.isOpen() ? 1 : 0), summed ? nextSum_ : kNoSum});
    nextSum_ = (nextSum_ + 1) % kSums;
    if (summed || sumCount_ != 0) ++sumCount_;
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
    std::uint32_t sum;
  };

  /// Splits the box by tokens where its block tables would not fit a launch, and by layers where a launch is full.
  void addBox(Copy const& copy, Box const& box, Bytes denseOffset, unsigned maxSms) {
    std::uint32_t const count = box.tokens.count();
    std::uint32_t step = count;
    for (std::uint32_t done = 0; done < count;) {
      Range const tokens{done, done + std::min(step, count - done)};
      BoxRows const rows(copy, box, denseOffset, tokens);
      if (!LaunchBatch::canHold(rows, box.layers.begin, tableBytes_)) {
        if (tokens.size() == 1) fail(ErrorCode::Unsupported, "one token of one layer is too large to copy on a GPU");
        step = (tokens.size() + 1) / 2;
        continue;
      }
      for (Range layers = box.layers; !layers.empty();) {
        join(maxSms);
        layers.begin += batch_.append(box, rows, layers, copy.checksum ? nextSum_ : kNoSum);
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
      Pending const copy = pending_.front();
      done_.push_back({copy.cookie, copy.sum == kNoSum ? 0 : device_->sum(copy.sum)});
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
