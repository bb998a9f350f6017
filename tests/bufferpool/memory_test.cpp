#include <sys/mman.h>

#include <algorithm>

#include "bufferpool/peer.hpp"
#include "host/available.hpp"
#include "host/mapping.hpp"
#include "kvferry/cuda_mem_pool.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/gate.hpp"
#include "support/expect.hpp"
#include "support/files.hpp"

namespace kvferry::test {
namespace {

using namespace detail;
using namespace detail::bufferpool;

TEST(Memory, ReadsAndPrintsItsNames) {
  EXPECT_EQ(Memory("host"), Memory::host());
  EXPECT_EQ(Memory("cuda").toString(), "cuda:0");
  EXPECT_EQ(Memory("cuda:12").device(), 12);
  for (char const* text : {"gpu", "cuda:", "cuda:-1", "cuda:1x"}) {
    EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {text}, [&] { return Memory(text); }));
  }
}

TEST(Memory, ADeviceThatIsNotThereIsRefusedByName) {
  auto const absent = Memory::cuda(cuda::deviceCount());
  auto const name = absent.toString();
  EXPECT_TRUE(throws(ErrorCode::Unsupported, {name, "GPU"}, [&] { Allocation::plain(absent, 1); }));
  EXPECT_TRUE(throws(ErrorCode::Unsupported, {name}, [&] { Allocation::exportable(absent, 1); }));
  EXPECT_TRUE(throws(ErrorCode::Unsupported, {name}, [&] { Allocation::plain(Memory::host(), 1, absent); }));
  EXPECT_TRUE(throws(ErrorCode::Unsupported, {name}, [&] { freeBytes(absent); }));
  EXPECT_TRUE(throws(ErrorCode::Unsupported, {name}, [&] { CudaMemPool::primary(absent); }));
  EXPECT_TRUE(throws(ErrorCode::Unsupported, {"GPU"}, [&] { return cuda::Stream(absent); }));
  EXPECT_TRUE(throws(ErrorCode::Unsupported, {"GPU"}, [&] { Gate::capture(CudaStream{}, absent); }));
  EXPECT_FALSE(CudaMemPool::isSupported(absent));
  EXPECT_FALSE(CudaMemPool::isSupported(Memory::host()));
}

TEST(Allocation, HostMemoryIsAlignedZeroedAndWritableToItsEnd) {
  for (Bytes const size : {Bytes{0}, Bytes{1}, Bytes{5000}, 4_MiB + 1}) {
    for (auto const& allocation : {Allocation::plain({}, size), Allocation::exportable({}, size)}) {
      Extent const whole{allocation->data(), allocation->size()};
      ASSERT_EQ(whole.size, size);
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(whole.data) % (size > 2_MiB ? 2_MiB : 4_KiB), 0U);
      EXPECT_TRUE(contentsOf(whole, {}) == Contents(size));
      fillBytes(whole.data, {}, std::byte{7}, size);
      EXPECT_TRUE(contentsOf(whole, {}) == Contents(size, std::byte{7}));
    }
  }
}

TEST(Allocation, ExportableHostMemoryIsCommittedAtOnce) {
  auto const allocation = Allocation::exportable({}, 5_MiB);
  std::vector<unsigned char> resident(5_MiB / pageSize());
  ASSERT_EQ(::mincore(allocation->data(), allocation->size(), resident.data()), 0);
  EXPECT_TRUE(std::ranges::all_of(resident, [](unsigned char page) { return (page & 1U) != 0; }));
}

TEST(Allocation, MoreThanTheHostHasIsRefused) {
  for (Bytes const size : {2 * freeBytes({}) + 64_GiB, ~Bytes{0}}) {
    EXPECT_TRUE(throws(ErrorCode::OutOfMemory, {"cannot allocate"}, [&] { Allocation::exportable({}, size); }));
    EXPECT_TRUE(throws(ErrorCode::OutOfMemory, {"cannot allocate"}, [&] { Allocation::plain({}, size); }));
  }
}

class AvailableHostBytes : public testing::Test {
 protected:
  void SetUp() override { root_.write("/proc/meminfo", "MemTotal: 1000 kB\nMemFree: 1 kB\nMemAvailable:   800 kB\n"); }

  ScratchFolder const root_;
};

TEST_F(AvailableHostBytes, IsTheMachinesWithoutALimit) {
  root_.write("/proc/self/cgroup", "0::/pod\n");
  root_.write("/sys/fs/cgroup/pod/memory.max", "max\n");
  EXPECT_EQ(availableHostBytes(root_.path()), 800_KiB);
}

TEST_F(AvailableHostBytes, HonoursTheTightestAncestorAndCountsThePageCacheAsFree) {
  root_.write("/proc/self/cgroup", "0::/pod/app\n");
  root_.write("/sys/fs/cgroup/pod/app/memory.max", "90000\n");
  root_.write("/sys/fs/cgroup/pod/memory.max", "50000\n");
  root_.write("/sys/fs/cgroup/pod/memory.current", "45000\n");
  root_.write("/sys/fs/cgroup/pod/memory.stat", "anon 9\nshmem 20000\ninactive_file 3000\nactive_file 200\n");
  EXPECT_EQ(availableHostBytes(root_.path()), 8200U);
}

TEST_F(AvailableHostBytes, FindsAVersionOneLimitAtAContainersMountPoint) {
  root_.write("/proc/self/cgroup", "5:cpu,cpuacct:/docker/x\n4:memory:/docker/x\n0::/\n");
  root_.write("/sys/fs/cgroup/memory/memory.limit_in_bytes", "50000\n");
  root_.write("/sys/fs/cgroup/memory/memory.usage_in_bytes", "60000\n");
  EXPECT_EQ(availableHostBytes(root_.path()), 0U);
  root_.write("/sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 15000\n");
  EXPECT_EQ(availableHostBytes(root_.path()), 5000U);
}

TEST(Gate, IsNullForNothing) { EXPECT_EQ(Gate::capture({}, {}), nullptr); }

TEST(Gate, AsksAConditionUntilItFirstHolds) {
  int calls = 0;
  auto const gate = Gate::capture(After::condition([&] { return ++calls == 2; }), {});
  EXPECT_FALSE(gate->isOpen());
  EXPECT_TRUE(gate->isOpen());
  EXPECT_TRUE(gate->isOpen());
  EXPECT_EQ(calls, 2);
}

TEST(Gate, RefusesWhatCouldNeverOpen) {
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"empty"}, [] { Gate::capture(After::condition({}), {}); }));
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"null"}, [] { Gate::capture(CudaEvent{}, {}); }));
}

}  // namespace
}  // namespace kvferry::test
