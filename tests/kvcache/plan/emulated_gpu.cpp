#include "kvcache/plan/emulated_gpu.hpp"

#include <gtest/gtest.h>

#include <array>
#include <cstring>
#include <deque>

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
    for (std::uint32_t tile = 0; tile < launch.tiles; ++tile) {
      KernelJob const& job = *findJob(launch, table, tile);
      std::uint64_t sum = 0;
      for (std::uint32_t lane = 0; lane < kWarp; ++lane) sum += moveTile<AlignedAccess>(job, table, tile, lane);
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

}  // namespace

std::unique_ptr<detail::Copier> makeEmulatedGpuCopier(Bytes tableBytes, std::uint64_t refusedLaunch) {
  return makeCopier(std::make_unique<EmulatedDevice>(tableBytes, refusedLaunch));
}

}  // namespace kvferry::test
