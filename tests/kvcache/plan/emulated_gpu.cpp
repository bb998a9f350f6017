#include "kvcache/plan/emulated_gpu.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>

#include "copy/gpu/coded_tile.hpp"
#include "copy/gpu/device.hpp"
#include "kvferry/error.hpp"

namespace kvferry::test {
namespace {

using namespace detail::kvcache::gpu;

struct AlignedAccess {
  static void check(std::byte const* address, std::uint32_t width) {
    if (reinterpret_cast<std::uintptr_t>(address) % width != 0) throw std::logic_error("misaligned access");
  }

  template <std::uint32_t kWidth>
  static Word load(std::byte const* address) {
    check(address, kWidth);
    Word word{};
    std::memcpy(&word, address, kWidth);
    return word;
  }

  template <std::uint32_t kWidth>
  static void store(std::byte* address, Word const& word) {
    check(address, kWidth);
    std::memcpy(address, &word, kWidth);
  }
};

struct EmulatedWarp {
  template <class State>
  using Lanes = std::array<State, kWarp>;

  static void each(auto& lanes, auto step) {
    for (std::uint32_t lane = 0; lane < kWarp; ++lane) step(lane, lanes[lane]);
  }

  static std::uint64_t scan(auto& lanes) {
    std::uint64_t sum = 0;
    for (auto& lane : lanes) sum += std::exchange(lane.tally, sum);
    return sum;
  }

  std::uint64_t add(std::uint32_t slot, std::uint64_t value) const {
    return std::exchange(sums.at(slot), sums.at(slot) + value);
  }

  std::array<std::uint64_t, kSums>& sums;
};

class EmulatedDevice final : public CopyDevice {
 public:
  EmulatedDevice(Bytes tableBytes, std::uint64_t refusedLaunch)
      : tableBytes_(tableBytes), refusedLaunch_(refusedLaunch), tables_(kTables * tableBytes) {}

  std::span<std::byte> tables() override { return tables_; }

  void launch(Launch const& launch, std::byte const* table, unsigned /*maxSms*/) override {
    EXPECT_LE(launch.tableBytes, tableBytes_);
    if (launch.number == refusedLaunch_) throw Error(ErrorCode::OutOfMemory, "cannot launch a copy");
    auto& queued = queue_.emplace_back(Queued{.launch = launch, .table = table});
    if (launch.tableBytes > kInlineTableBytes) return;
    queued.parameters.assign(table, table + launch.tableBytes);
    queued.table = queued.parameters.data();
  }

  std::uint64_t finished() override {
    if (!queue_.empty() && ++polls_ % 4 == 0) {
      execute(queue_.front().launch, queue_.front().table);
      queue_.pop_front();
    }
    return finished_;
  }

  std::uint64_t sum(std::uint32_t slot) override { return reported_.at(slot); }

 private:
  struct Queued {
    Launch launch;
    std::byte const* table;
    std::vector<std::byte> parameters;
  };

  void execute(Launch const& launch, std::byte const* table) {
    // Backwards, since nothing may depend on the order in which a GPU runs the tiles.
    for (std::uint32_t tile = launch.tiles; tile-- > 0;) {
      KernelJob const& job = *findJob(launch, table, tile);
      std::uint64_t sum = 0;
      if (job.coding.tiles != nullptr) {
        EXPECT_TRUE(launch.codes);
        EmulatedWarp warp{sums_};
        sum = codeTile<AlignedAccess>(warp, job, table, tile, sums_.at(job.coding.tally));
      } else {
        for (std::uint32_t lane = 0; lane < kWarp; ++lane) sum += moveTile<AlignedAccess>(job, table, tile, lane);
      }
      if (job.sum != kNoSum) sums_.at(job.sum) += sum;
    }
    for (std::uint32_t i = 0; i < launch.sumCount; ++i) {
      std::uint32_t const slot = (launch.firstSum + i) % kSums;
      reported_[slot] = std::exchange(sums_[slot], 0);
    }
    finished_ = launch.number;
  }

  Bytes tableBytes_;
  std::uint64_t refusedLaunch_;
  std::vector<std::byte> tables_;
  std::deque<Queued> queue_;
  std::array<std::uint64_t, kSums> sums_{};
  std::array<std::uint64_t, kSums> reported_{};
  std::uint64_t polls_ = 0;
  std::uint64_t finished_ = 0;
};

class EmulatedEngine final : public detail::CopyEngine {
 public:
  explicit EmulatedEngine(std::uint32_t mostRows) : mostRows_(mostRows) {}

  bool add(std::span<detail::PitchedCopy const> copies) override {
    auto const refused = std::ranges::find_if(copies, [&](auto const& copy) { return copy.rows > mostRows_; });
    lists_.emplace_back(copies.begin(), refused);
    return refused == copies.end();
  }

  bool poll() override {
    if (lists_.empty() || ++polls_ % 3 != 0) return false;
    for (auto const& copy : lists_.front()) {
      EXPECT_TRUE(copy.rows == 1 || std::min(copy.toPitch, copy.fromPitch) >= copy.width);
      for (std::uint32_t row = 0; row < copy.rows; ++row) {
        std::memcpy(copy.to + row * copy.toPitch, copy.from + row * copy.fromPitch, copy.width);
      }
    }
    lists_.pop_front();
    return true;
  }

 private:
  std::uint32_t mostRows_;
  std::deque<std::vector<detail::PitchedCopy>> lists_;
  unsigned polls_ = 0;
};

}  // namespace

std::unique_ptr<detail::CopyEngine> makeEmulatedCopyEngine(std::uint32_t mostRows) {
  return std::make_unique<EmulatedEngine>(mostRows);
}

std::unique_ptr<detail::Copier> makeEmulatedGpuCopier(Bytes tableBytes, std::uint64_t refusedLaunch) {
  return makeCopier(std::make_unique<EmulatedDevice>(tableBytes, refusedLaunch));
}

}  // namespace kvferry::test
