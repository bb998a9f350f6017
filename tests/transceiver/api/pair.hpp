#pragma once

#include <optional>
#include <string>

#include "support/gpu.hpp"
#include "support/nodes.hpp"

namespace kvferry::test {

struct Arrangement {
  std::string name;
  Path path;
  Memory context;
  Memory generation;
  std::optional<Link> link;  ///< If it does not depend on the machine.
  bool encrypted = false;

  friend std::ostream& operator<<(std::ostream& out, Arrangement const& each) { return out << each.name; }
};

/// A context and a generation node in one process, on each path and between each kind of memory.
class PairTest : public testing::TestWithParam<Arrangement> {
 protected:
  void SetUp() override {
    if (GetParam().context.isCuda() || GetParam().generation.isCuda()) {
      KVFERRY_NEEDS_GPU();
    }
    contextOptions = generationOptions = smallOptions(GetParam().path);
    if (GetParam().encrypted) contextOptions.secrets = generationOptions.secrets = {newTransferId()};
    contextPool = {.blocks = 256, .memory = GetParam().context, .seed = 1};
    generationPool = {.blocks = 256, .memory = GetParam().generation, .seed = 2};
  }

  void start() {
    context.emplace(spec, contextPool, contextOptions);
    generation.emplace(spec, generationPool, generationOptions);
  }

  /// Moves a new request, checks every byte of the receiver's pool, and frees the blocks.
  Outcome transfer(Tokens tokens, Tokens crossTokens = 0) {
    auto const request = ++requests_;
    auto const source = context->filled(tokens, request, crossTokens);
    auto const destination = generation->pool.allocate(tokens, crossTokens);
    auto const offer = context->node.offer(newTransferId(), source);
    auto const fetch = generation->node.fetch(offer.ticket(), destination);
    EXPECT_TRUE(succeeds(fetch));
    EXPECT_TRUE(generation->pool.holdsOnly(destination, request));
    EXPECT_TRUE(succeeds(offer));
    EXPECT_EQ(outcomeOf(fetch).route.encrypted, GetParam().encrypted);
    context->pool.release(source);
    generation->pool.release(destination);
    return outcomeOf(fetch);
  }

  CacheSpec spec = smallSpec();
  PoolOptions contextPool;
  PoolOptions generationPool;
  TransceiverOptions contextOptions;
  TransceiverOptions generationOptions;
  std::optional<TestNode> context;
  std::optional<TestNode> generation;

 private:
  std::uint64_t requests_ = 1000;
};

inline auto everyArrangement() {
  auto const gpu = Memory::cuda(0);
  return testing::Values(
      Arrangement{"Direct", Path::Direct, {}, {}, Link::SharedMemory}, Arrangement{"Tcp", Path::Tcp, {}, {}, Link::Tcp},
      Arrangement{"EncryptedTcp", Path::Tcp, {}, {}, Link::Tcp, true},
      Arrangement{"GpuEncryptedTcp", Path::Tcp, gpu, gpu, Link::Tcp, true},
      Arrangement{"Ucx", Path::Ucx, {}, {}, std::nullopt}, Arrangement{"UcxTcp", Path::UcxTcp, {}, {}, Link::Tcp},
      Arrangement{"GpuDirect", Path::Direct, gpu, gpu, Link::CudaIpc},
      Arrangement{"GpuToHostDirect", Path::Direct, gpu, {}, Link::CudaIpc},
      Arrangement{"HostToGpuDirect", Path::Direct, {}, gpu, Link::SharedMemory},
      Arrangement{"GpuUcx", Path::Ucx, gpu, gpu, std::nullopt},
      Arrangement{"HostToGpuUcxTcp", Path::UcxTcp, {}, gpu, Link::Tcp});
}

}  // namespace kvferry::test
