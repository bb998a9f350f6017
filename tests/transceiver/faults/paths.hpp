#pragma once

#include "support/gpu.hpp"
#include "transceiver/faults/harness/peer.hpp"

namespace kvferry::test {

struct PathCase {
  std::string name;
  Path path;
  Memory memory;
  bool encrypted = false;

  friend std::ostream& operator<<(std::ostream& out, PathCase const& each) { return out << each.name; }
};

/// The two sides differ in chunk size, lanes and, mostly, memory order. No timeout is set that a test could reach, so
/// whatever ends a transfer is what the test did to it.
class OnEveryPath : public testing::TestWithParam<PathCase> {
 protected:
  void SetUp() override {
    if (onGpu()) {
      KVFERRY_NEEDS_GPU();
    }
    sending.path = receiving.path = GetParam().path;
    sending.memory = receiving.memory = GetParam().memory;
    if (GetParam().encrypted) sending.secret = receiving.secret = newTransferId();
    // In this order, chunks go straight from the blocks to the socket.
    if (GetParam().path == Path::Tcp) sending.order = detail::MemoryOrder::TokenMajor;
    if (GetParam().path == Path::Nccl) sending.lanes = receiving.lanes = 1;
  }

  static bool onGpu() { return GetParam().memory.isCuda(); }

  /// CUDA, NCCL and UCX's TCP make some descriptors and threads when first used, and keep them.
  static bool keepsFirstUse() { return onGpu() || GetParam().path == Path::UcxTcp; }

  test::Setup sending{.order = detail::MemoryOrder::HeadMajor, .lanes = 2, .chunkBytes = 48_KiB};
  test::Setup receiving{.lanes = 3, .chunkBytes = 32_KiB};
};

inline auto everyPath() {
  auto const gpu = Memory::cuda(0);
  return testing::Values(PathCase{"Direct", Path::Direct, {}}, PathCase{"Tcp", Path::Tcp, {}},
                         PathCase{"EncryptedTcp", Path::Tcp, {}, true}, PathCase{"GpuTcp", Path::Tcp, gpu, true},
                         PathCase{"Ucx", Path::Ucx, {}}, PathCase{"UcxTcp", Path::UcxTcp, {}},
                         PathCase{"GpuDirect", Path::Direct, gpu}, PathCase{"GpuUcx", Path::Ucx, gpu},
                         PathCase{"GpuUcxTcp", Path::UcxTcp, gpu}, PathCase{"GpuNccl", Path::Nccl, gpu});
}

}  // namespace kvferry::test
