#include <numeric>

#include "bufferpool/cuda/read_by_kernel.hpp"
#include "bufferpool/peer.hpp"
#include "cuda/driver.hpp"
#include "support/expect.hpp"
#include "support/files.hpp"
#include "support/gpu.hpp"
#include "virtual_memory.hpp"

namespace kvferry::test {
namespace {

using namespace detail;

/// As an engine's allocator has it: segments side by side, in a range that has room for more.
class EngineRange {
 public:
  EngineRange(std::vector<Bytes> sizes, CUmemAllocationHandleType handleType)
      : sizes_(std::move(sizes)), size_(std::accumulate(sizes_.begin(), sizes_.end(), Bytes{0})) {
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes = handleType;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    cuda::check(driver_.memAddressReserve(&base_, 2 * size_, 0, 0, 0), "reserve");
    auto at = base_;
    for (Bytes const size : sizes_) {
      cuda::check(driver_.memCreate(&handles_.emplace_back(), size, &properties, 0), "create");
      cuda::check(driver_.memMap(std::exchange(at, at + size), size, 0, handles_.back(), 0), "map");
    }
    CUmemAccessDesc const access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    cuda::check(driver_.memSetAccess(base_, size_, &access, 1), "set access");
  }

  ~EngineRange() {
    auto at = base_;
    for (Bytes const size : sizes_) driver_.memUnmap(std::exchange(at, at + size), size);
    for (auto const handle : handles_) driver_.memRelease(handle);
    driver_.memAddressFree(base_, 2 * size_);
  }

  std::byte* at(Bytes offset) const { return reinterpret_cast<std::byte*>(base_ + offset); }

 private:
  cuda::DeviceScope const scope_{Memory::cuda(0)};
  cuda::Driver const& driver_ = cuda::driver();
  std::vector<Bytes> sizes_;
  Bytes size_;
  CUdeviceptr base_ = 0;
  std::vector<CUmemGenericAllocationHandle> handles_;
};

class GpuSegments : public testing::Test {
 protected:
  void SetUp() override {
    KVFERRY_NEEDS_GPU();
    if (!cuda::canShareSegments(gpu)) GTEST_SKIP() << "this GPU shares no memory as descriptors";
  }

  void fill(std::vector<Extent> const& extents) const {
    for (unsigned i = 0; i < extents.size(); ++i) {
      copyBytes(extents[i].data, gpu, pattern(extents[i].size, i).data(), Memory::host(), extents[i].size);
    }
  }

  Memory const gpu = Memory::cuda(0);
  ScratchFolder const folder;
  std::string const path = folder.path();
};

TEST_F(GpuSegments, OurPoolIsMappedFromAnotherPidNamespaceAndOutlivesItsOwner) {
  Peer exporter({"export", "cuda:0"}, path);
  auto const reference = fromElsewhere(exporter.readLine());
  auto first = Import::open(reference, {.user = gpu, .socketDir = path});
  auto const second = Import::open(reference, {.user = gpu, .socketDir = path});
  first.reset();
  exporter.kill();
  EXPECT_FALSE(second->isOnAnotherGpu());
  for (unsigned const i : {0U, 2U, 3U}) {
    auto const extent = second->extents()[i];
    EXPECT_TRUE(readByKernel(extent.data, extent.size) == pattern(extent.size, i)) << i;
  }
}

TEST_F(GpuSegments, AnEngineInTheSamePidNamespaceWritesWithoutBeingGivenTheFolder) {
  Peer exporter({"export", "cuda:0"}, path);
  auto const import = Import::open(exporter.readLine(), {.writable = true});
  ASSERT_EQ(import->memory(), gpu);
  EXPECT_EQ(differenceFromSample(*import), "");
  fillBytes(import->extents()[0].data, gpu, std::byte{42}, 1);
  EXPECT_EQ(exporter.firstByte(), 42);
}

TEST_F(GpuSegments, OurPoolIsSharedWithinThisProcessAndFreedInTheEnd) {
  SamplePool const pool(gpu, Allocation::Reach::SocketFolder);
  auto const exported = Export::create(gpu, pool.extents, SamplePool::note(), path);
  EXPECT_EQ(differenceFromSample(*Import::open(exported->reference(), {})), "");

  // Together these are more than the GPU has.
  Bytes const size = freeBytes(gpu) / 8;
  for (int round = 0; round < 10; ++round) {
    auto const large = Allocation::exportable(gpu, size, Allocation::Reach::SocketFolder);
    Extent const whole{large->data(), size};
    auto const shared = Export::create(gpu, {&whole, 1}, "", path);
    EXPECT_EQ(Import::open(fromElsewhere(shared->reference()), {.socketDir = path})->extents()[0].size, size);
  }
  EXPECT_TRUE(throws(ErrorCode::OutOfMemory, {"cannot allocate"}, [&] {
    Allocation::exportable(gpu, cuda::deviceInfo(gpu).totalBytes + 1_GiB, Allocation::Reach::SocketFolder);
  }));
}

TEST_F(GpuSegments, AnEnginesExtentsMayCrossShareAndSkipSegments) {
  EngineRange const range({2_MiB, 4_MiB, 2_MiB, 2_MiB, 2_MiB, 2_MiB}, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  std::vector<Extent> const extents{
      {range.at(2_MiB - 5), 1_MiB}, {}, {range.at(5_MiB), 5000}, {range.at(11_MiB + 1), 2_MiB + 3}};
  fill(extents);
  auto const exported = Export::create(gpu, extents, SamplePool::note(), path);
  EXPECT_EQ(Peer({"import", exported->reference()}).readLine(), "ok");
  EXPECT_EQ(Peer({"import", fromElsewhere(exported->reference())}, path).readLine(), "ok");
}

TEST_F(GpuSegments, AnExtentMaySpanMoreSegmentsThanAMessageHolds) {
  constexpr std::size_t kCount = 300;
  EngineRange const range(std::vector(kCount, 2_MiB), CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  std::vector<Extent> extents;
  for (std::size_t i = 1; i < kCount; ++i) extents.push_back({range.at(i * 2_MiB - 50), 100});
  fill(extents);
  Extent const whole{range.at(0), kCount * 2_MiB};
  auto const exported = Export::create(gpu, {&whole, 1}, "", path);
  auto const import = Import::open(fromElsewhere(exported->reference()), {.user = gpu, .socketDir = path});
  auto* const mapped = import->extents().at(0).data;
  EXPECT_NE(mapped, whole.data);
  for (unsigned i = 0; i < extents.size(); ++i) {
    EXPECT_TRUE(readByKernel(mapped + (extents[i].data - whole.data), 100) == pattern(100, i)) << i;
  }
}

TEST_F(GpuSegments, WhatCannotBeSharedIsRefusedWithTheSettingThatAllowsIt) {
  auto const isRefusedIn = [&](std::string const& socketDir, Extent extent, std::string_view reason) {
    return throws(ErrorCode::Unsupported, {reason}, [&] { Export::create(gpu, {&extent, 1}, "", socketDir); });
  };
  EngineRange const shareable({2_MiB}, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  EngineRange const unshareable({2_MiB}, CU_MEM_HANDLE_TYPE_NONE);
  EXPECT_TRUE(isRefusedIn("", {shareable.at(0), 100}, "--socket-dir"));
  EXPECT_TRUE(isRefusedIn(path, {shareable.at(1), 2_MiB}, "all mapped"));
  EXPECT_TRUE(isRefusedIn(path, {unshareable.at(0), 100}, "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC=1"));
}

TEST_F(GpuSegments, MemoryFromCudaMallocStaysInItsPidNamespace) {
  SamplePool const pool(gpu);
  auto const exported = Export::create(gpu, pool.extents, SamplePool::note(), path);
  EXPECT_EQ(Peer({"import", exported->reference()}, path).readLine(), "ok");
  auto const answer = Peer({"import", fromElsewhere(exported->reference())}, path).readLine();
  EXPECT_NE(answer.find("expandable_segments:True"), std::string::npos) << answer;
}

}  // namespace
}  // namespace kvferry::test
