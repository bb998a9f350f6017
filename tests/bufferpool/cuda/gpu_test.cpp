#include "support/gpu.hpp"

#include <atomic>
#include <future>

#include "bufferpool/cuda/read_by_kernel.hpp"
#include "bufferpool/peer.hpp"
#include "kvferry/cache_trans_buffer_manager.hpp"
#include "kvferry/cuda_mem_pool.hpp"
#include "kvferry/detail/cuda_check.hpp"
#include "kvferry/detail/gate.hpp"
#include "kvferry/fallback_pool.hpp"
#include "support/expect.hpp"

namespace kvferry::test {
namespace {

using namespace detail;
using namespace std::chrono_literals;
constexpr Memory kGpu = Memory::cuda(0);

/// Holds a stream up until it is destroyed.
class Stall {
 public:
  explicit Stall(CudaStream stream) : stream_(stream) {
    auto const wait = [](void* flag) { eventually([&] { return static_cast<std::atomic<bool>*>(flag)->load(); }); };
    cuda::check(cudaLaunchHostFunc(stream, wait, &released_), "stall");
  }
  ~Stall() {
    released_ = true;
    cudaStreamSynchronize(stream_);
  }

 private:
  CudaStream stream_;
  std::atomic<bool> released_ = false;
};

cudaMemoryType typeOf(void const* address) {
  cudaPointerAttributes attributes{};
  cuda::check(cudaPointerGetAttributes(&attributes, address), "attributes");
  return attributes.type;
}

bool kernelReads(Extent extent, unsigned seed) {
  return readByKernel(extent.data, extent.size) == pattern(extent.size, seed);
}

TEST(GpuMemory, DescribesTheDevice) {
  KVFERRY_NEEDS_GPU();
  auto const info = cuda::deviceInfo(kGpu);
  EXPECT_EQ(info.uuid.size(), 40U);
  EXPECT_GT(info.smCount, 0U);
  EXPECT_LE(freeBytes(kGpu), info.totalBytes);
  int device = -1;
  EXPECT_EQ(cudaDeviceGetByPCIBusId(&device, info.pciBusId.c_str()), cudaSuccess);
  EXPECT_EQ(device, 0);
}

TEST(GpuMemory, CopiesAndFillsEveryKindAndSurvivesRunningOut) {
  KVFERRY_NEEDS_GPU();
  EXPECT_TRUE(throws(ErrorCode::OutOfMemory, {"cuda:0"}, [] { Allocation::plain(kGpu, 4096_GiB); }));
  for (auto const& allocation :
       {Allocation::plain(kGpu, 5000), Allocation::exportable(kGpu, 5000), Allocation::plain({}, 5000, kGpu)}) {
    copyBytes(allocation->data(), allocation->memory(), pattern(5000, 1).data(), {}, 5000);
    EXPECT_TRUE(kernelReads({allocation->data(), 5000}, 1));
    fillBytes(allocation->data(), allocation->memory(), std::byte{9}, 5000);
    EXPECT_TRUE(readByKernel(allocation->data(), 5000) == Contents(5000, std::byte{9}));
  }
}

TEST(GpuGate, WaitsForWhatWasQueuedBeforeItAndNothingLater) {
  KVFERRY_NEEDS_GPU();
  cuda::Stream const owned(kGpu);
  cuda::Event event(kGpu);
  for (auto const& [stream, memory] :
       {std::pair(owned.get(), kGpu), {owned.get(), Memory::host()}, {CudaStream{}, kGpu}}) {
    std::optional<Stall> stall(stream);
    event.record(stream);
    auto const afterStream = Gate::capture(stream, memory);
    auto const afterEvent = Gate::capture(event.get(), memory);
    auto const onNewThread = [](auto const& gate) {
      return std::async(std::launch::async, [&] { return gate->isOpen(); }).get();
    };
    EXPECT_FALSE(onNewThread(afterStream));
    EXPECT_FALSE(onNewThread(afterEvent));
    stall.emplace(stream);
    EXPECT_TRUE(onNewThread(afterStream));
    EXPECT_TRUE(onNewThread(afterEvent));
  }
}

TEST(GpuGate, RefusesACapturingStreamAndOtherCallsLeaveTheCaptureIntact) {
  KVFERRY_NEEDS_GPU();
  cuda::Stream const captured(kGpu);
  cuda::Stream const other(kGpu);
  auto const buffer = Allocation::plain(kGpu, 256);
  std::shared_ptr<Allocation> added;
  ASSERT_EQ(cudaStreamBeginCapture(captured.get(), cudaStreamCaptureModeGlobal), cudaSuccess);
  EXPECT_EQ(cudaMemsetAsync(buffer->data(), 1, 256, captured.get()), cudaSuccess);
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"captured"}, [&] { Gate::capture(captured.get(), kGpu); }));
  std::async(std::launch::async, [&] {
    added = Allocation::plain(kGpu, 256);
    fillBytes(added->data(), kGpu, std::byte{2}, 256);
    auto const gate = Gate::capture(other.get(), kGpu);
    EXPECT_TRUE(eventually([&] { return !gate || gate->isOpen(); }));
  }).get();
  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamEndCapture(captured.get(), &graph), cudaSuccess);
  cudaGraphDestroy(graph);
}

TEST(GpuMemPool, KeepsFreedMemoryUntilItIsTrimmed) {
  KVFERRY_NEEDS_GPU();
  if (!CudaMemPool::isSupported(kGpu)) GTEST_SKIP() << "this GPU has no stream-ordered pools";
  EXPECT_EQ(&CudaMemPool::primary(kGpu), &CudaMemPool::primary(kGpu));
  CudaMemPool pool(kGpu);
  cuda::Stream const stream(kGpu);
  ASSERT_TRUE(pool.isStreamOrdered());
  auto* const data = pool.allocate(8_MiB, stream.get());
  stream.synchronize();
  EXPECT_EQ(pool.usedBytes(), 8_MiB);
  pool.deallocate(data, stream.get());
  stream.synchronize();
  EXPECT_EQ(pool.usedBytes(), 0U);
  EXPECT_GE(pool.freeBytes(), 8_MiB);
  EXPECT_EQ(pool.freeBytes(), pool.reservedBytes());
  pool.trimTo(0);
  EXPECT_EQ(pool.reservedBytes(), 0U);
}

TEST(GpuMemPool, BothModesGiveWorkingMemoryAndRefuseADoubleFree) {
  KVFERRY_NEEDS_GPU();
  cuda::Stream const stream(kGpu);
  for (auto const mode : {CudaMemPool::Mode::Auto, CudaMemPool::Mode::Plain}) {
    std::optional<CudaMemPool> pool(std::in_place, kGpu, mode);
    auto* const data = pool->allocate(1_MiB, stream.get());
    pool->deallocate(data, stream.get());
    EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"freed before"}, [&] { pool->deallocate(data, stream.get()); }));
    stream.synchronize();
    auto const shared = pool->allocateShared(2_MiB);
    EXPECT_EQ(pool->usedBytes(), 2_MiB);
    pool.reset();
    copyBytes(shared.get(), kGpu, pattern(2_MiB, 3).data(), {}, 2_MiB);
    EXPECT_TRUE(kernelReads({shared.get(), 2_MiB}, 3));
  }
}

TEST(GpuStaging, SlotsAndFallbackChunksAreOfTheSameKind) {
  KVFERRY_NEEDS_GPU();
  for (auto const& [memory, type] : {std::pair(kGpu, cudaMemoryTypeDevice), {Memory::host(), cudaMemoryTypeHost}}) {
    CacheTransBufferManager manager({.memory = memory, .pinnedFor = kGpu, .slotBytes = 1_MiB});
    auto const slot = manager.leaseChunk(Direction::Send, 30s);
    auto const extra = manager.leaseChunk(Direction::Send, 30s);
    EXPECT_TRUE(extra.isFallback());
    EXPECT_EQ(typeOf(slot.data()), type);
    EXPECT_EQ(typeOf(extra.data()), type);
  }
}

TEST(GpuStaging, TheManagerDrawsOnThePrimaryPoolOnlyIfAsked) {
  KVFERRY_NEEDS_GPU();
  if (!CudaMemPool::isSupported(kGpu)) GTEST_SKIP() << "this GPU has no stream-ordered pools";
  for (bool const asked : {false, true}) {
    CacheTransBufferManager manager({.memory = kGpu, .useMemoryPool = asked});
    Bytes const before = CudaMemPool::primary(kGpu).usedBytes();
    auto const targets = manager.getOrAllocateSendBuffers({}, 2, 1_MiB);
    EXPECT_EQ(CudaMemPool::primary(kGpu).usedBytes() - before, asked ? 2_MiB : 0);
  }
}

TEST(GpuStaging, TheFallbackDrawsOnThePrimaryPoolAndWaitsWhenTheDeviceIsFull) {
  KVFERRY_NEEDS_GPU();
  auto& primary = CudaMemPool::primary(kGpu);
  FallbackPool pool({.memory = kGpu, .capBytes = 8192_GiB});
  pool.acquire({"a", 4_MiB}, 30s);
  EXPECT_EQ(primary.usedBytes(), primary.isStreamOrdered() ? 4_MiB : 0);
  pool.trim();
  EXPECT_EQ(primary.reservedBytes(), 0U);

  CacheTransBufferManager manager({.memory = kGpu, .fallbackBytes = 8192_GiB});
  EXPECT_TRUE(
      throws(ErrorCode::Timeout, {"out of memory"}, [&] { manager.getOrAllocateSendBuffers({}, 1, 4096_GiB, 1ms); }));
  EXPECT_EQ(typeOf(manager.getOrAllocateSendBuffers({}, 1, 1_MiB, 30s).buffers[0].data()), cudaMemoryTypeDevice);
}

TEST(GpuSharing, ImportsOfAnotherProcessesPoolEndIndependently) {
  KVFERRY_NEEDS_GPU();
  for (char const* memory : {"cuda:0", "host"}) {
    SCOPED_TRACE(memory);
    Peer exporter({"export", memory});
    auto const reference = exporter.readLine();
    auto first = Import::open(reference, {.user = kGpu});
    auto const second = Import::open(reference, {.user = kGpu});
    first.reset();
    EXPECT_EQ(second->memory(), kGpu);
    EXPECT_FALSE(second->isOnAnotherGpu());
    for (unsigned const i : {0U, 2U, 3U}) EXPECT_TRUE(kernelReads(second->extents()[i], i));
  }
}

TEST(GpuSharing, AHostImporterGetsTheExportersGpuAndCanWrite) {
  KVFERRY_NEEDS_GPU();
  Peer exporter({"export", "cuda:0"});
  auto const import = Import::open(exporter.readLine(), {.writable = true});
  ASSERT_EQ(import->memory(), kGpu);
  EXPECT_EQ(differenceFromSample(*import), "");
  fillBytes(import->extents()[0].data, kGpu, std::byte{42}, 1);
  EXPECT_EQ(exporter.firstByte(), 42);
}

TEST(GpuSharing, AnEnginesMemoryIsSharedOnlyWithOtherProcessesAndOursWithThisOneToo) {
  KVFERRY_NEEDS_GPU();
  SamplePool const pool(kGpu);
  auto const ours = Export::create(kGpu, pool.extents, SamplePool::note());
  EXPECT_EQ(differenceFromSample(*Import::open(ours->reference(), {})), "");

  // Small tensors, which the driver packs into one block.
  std::vector<Extent> tensors;
  std::vector<std::shared_ptr<void>> owners;
  for (auto const extent : pool.extents) {
    std::byte* data = nullptr;
    ASSERT_EQ(cudaMalloc(reinterpret_cast<void**>(&data), extent.size + 7), cudaSuccess);
    owners.emplace_back(data, cudaFree);
    tensors.push_back({data + 7, extent.size});
    copyBytes(data + 7, kGpu, extent.data, kGpu, extent.size);
  }
  auto const theirs = Export::create(kGpu, tensors, SamplePool::note());
  EXPECT_EQ(Peer({"import", theirs->reference()}).readLine(), "ok");
  EXPECT_TRUE(throws(ErrorCode::Unsupported, {"this process"}, [&] { Import::open(theirs->reference(), {}); }));
}

TEST(GpuSharing, MemoryThatIpcCannotExportIsRefusedWithTheReason) {
  KVFERRY_NEEDS_GPU();
  auto const isRefused = [](Extent extent, std::string_view reason) {
    return throws(ErrorCode::Unsupported, {reason}, [&] { Export::create(kGpu, {&extent, 1}, ""); });
  };
  Contents host(100);
  auto const pool = Allocation::exportable(kGpu, 2_MiB);
  EXPECT_TRUE(isRefused({host.data(), 100}, "not device memory"));
  EXPECT_TRUE(isRefused({pool->data() + 1, 1_GiB}, "past the end"));
  if (!CudaMemPool::isSupported(kGpu)) return;
  auto const pooled = CudaMemPool(kGpu).allocateShared(2_MiB);
  EXPECT_TRUE(isRefused({pooled.get(), 2_MiB}, "cudaMallocAsync"));
}

TEST(GpuPinning, OverlappingPinsEndIndependently) {
  KVFERRY_NEEDS_GPU();
  auto contents = pattern(3_MiB, 5);
  Extent const front{contents.data() + 3, 2_MiB};
  Extent const back{contents.data() + 1_MiB, 2_MiB};
  auto first = pinHostMemory({&front, 1}, kGpu);
  auto second = pinHostMemory({&back, 1}, kGpu);
  first.reset();
  EXPECT_TRUE(readByKernel(back.data, back.size) == Contents(back.data, back.data + back.size));
  second.reset();
  EXPECT_EQ(typeOf(front.data), cudaMemoryTypeUnregistered);
  EXPECT_EQ(typeOf(back.data + back.size - 1), cudaMemoryTypeUnregistered);
}

TEST(GpuPinning, MemoryThatIsLockedAlreadyIsLeftAlone) {
  KVFERRY_NEEDS_GPU();
  void* data = nullptr;
  ASSERT_EQ(cudaMallocHost(&data, 1_MiB), cudaSuccess);
  Extent const extent{static_cast<std::byte*>(data), 1_MiB};
  pinHostMemory({&extent, 1}, kGpu);
  EXPECT_EQ(typeOf(data), cudaMemoryTypeHost);
  EXPECT_EQ(cudaFreeHost(data), cudaSuccess);
}

}  // namespace
}  // namespace kvferry::test
