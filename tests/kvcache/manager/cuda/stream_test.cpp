#include <cuda_runtime_api.h>

#include "kvcache/manager/cuda/kernels.hpp"
#include "kvcache/manager/toy_model.hpp"
#include "support/expect.hpp"
#include "support/gpu.hpp"

namespace kvferry::test {
namespace {

constexpr Memory kGpu = Memory::cuda(0);

TEST(RuntimeBuffersGpu, ACapturedGraphSeesEachBatchEvenWhenTheHostRunsAhead) {
  KVFERRY_NEEDS_GPU();
  constexpr std::uint32_t kMaxRequests = 5;
  constexpr std::int64_t kSteps = 12;
  KvCacheManager const cache(toySpec(), {.memory = kGpu, .blocks = {64}, .blockSize = 4});
  RuntimeBuffers buffers(cache.layout(), {.requests = kMaxRequests, .stepTokens = 16, .sequenceTokens = 16});
  detail::cuda::Stream const stream(kGpu);
  auto const log = detail::Allocation::plain(kGpu, (kSteps + 1) * sizeof(std::int64_t));
  detail::fillBytes(log->data(), kGpu, std::byte{0}, log->size());

  cudaGraph_t graph = nullptr;
  cudaGraphExec_t launchable = nullptr;
  ASSERT_EQ(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal), cudaSuccess);
  logStep(buffers.arrays(), kMaxRequests, reinterpret_cast<std::int64_t*>(log->data()), stream.get());
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"captured"}, [&] { buffers.prepareStep({}, stream.get()); }));
  ASSERT_EQ(cudaStreamEndCapture(stream.get(), &graph), cudaSuccess);
  ASSERT_EQ(cudaGraphInstantiateWithFlags(&launchable, graph, 0), cudaSuccess);

  // With the stream held up, each prepareStep comes before the upload of the one before it.
  writeLate(nullptr, 0, stream.get());
  std::vector<std::int64_t> expected{kSteps};
  for (BlockId step = 0; step < kSteps; ++step) {
    std::vector<BlockTable> tables(static_cast<std::size_t>(step * 5 + 3) % (kMaxRequests + 1));
    std::vector<StepRequest> batch;
    std::int64_t sum = 0;
    for (auto& table : tables) {
      BlockId const block = step * 5 + static_cast<BlockId>(batch.size());
      table.ids = {block};
      bool const isContext = block % 3 == 0;
      batch.push_back(isContext ? StepRequest{RequestType::Context, 0, 2} : StepRequest{RequestType::Generation, 3, 1});
      batch.back().tables = {&table, 1};
      sum += 100 * block + (isContext ? 1020000 + 8 * block + 1 : 2040000 + 4 * block + 3);
    }
    expected.push_back(sum);
    buffers.prepareStep(batch, stream.get());
    ASSERT_EQ(cudaGraphLaunch(launchable, stream.get()), cudaSuccess);
  }
  stream.synchronize();

  std::vector<std::int64_t> logged(expected.size());
  detail::copyBytes(logged.data(), Memory::host(), log->data(), kGpu, logged.size() * sizeof(std::int64_t));
  EXPECT_EQ(logged, expected);
  EXPECT_EQ(cudaGraphExecDestroy(launchable), cudaSuccess);
  EXPECT_EQ(cudaGraphDestroy(graph), cudaSuccess);
}

TEST(ForkGpu, CopiesAfterTheWorkQueuedOnTheCallersStream) {
  KVFERRY_NEEDS_GPU();
  detail::cuda::Stream const stream(kGpu);
  KvCacheManager cache(toySpec(), {.memory = kGpu, .blocks = {4}, .blockSize = 4, .stream = stream.get()});
  auto const firstCell = [&](Sequence const& sequence) {
    auto const& region = cache.layout().groups[0].regions[0];
    auto const block = static_cast<Bytes>(sequence.tables()[0].ids[0]);
    return reinterpret_cast<std::uint64_t*>(static_cast<std::byte*>(region.base) + block * region.blockStride);
  };
  Sequence parent = cache.allocate(1);
  parent.fork();  // Loading the copy kernel may wait for the whole device, which would hide a missing wait.
  writeLate(firstCell(parent), 42, stream.get());
  parent.markComputed();
  Sequence child = parent.fork();
  child.append(1);

  ASSERT_NE(firstCell(child), firstCell(parent));
  std::uint64_t copied = 0;
  detail::copyBytes(&copied, Memory::host(), firstCell(child), kGpu, sizeof copied);
  EXPECT_EQ(copied, 42U);
}

TEST(ForkGpu, ACopyThatCannotRunFaultsTheCacheAndSaysWhy) {
  KVFERRY_NEEDS_GPU();
  detail::cuda::Stream const stream(kGpu);
  KvCacheManager cache(toySpec(), {.memory = kGpu, .blocks = {4}, .blockSize = 4, .stream = stream.get()});
  Sequence const parent = cache.allocate(1);

  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal), cudaSuccess);
  EXPECT_TRUE(throws(ErrorCode::DeviceFault, {"captured"}, [&] { parent.fork(); }));
  ASSERT_EQ(cudaStreamEndCapture(stream.get(), &graph), cudaSuccess);
  EXPECT_EQ(cudaGraphDestroy(graph), cudaSuccess);
  EXPECT_TRUE(throws(ErrorCode::DeviceFault, {"captured"}, [&] { cache.allocate(1); }));
}

}  // namespace
}  // namespace kvferry::test
