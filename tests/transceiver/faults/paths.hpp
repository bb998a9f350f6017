#pragma once

#include "support/gpu.hpp"
#include "transceiver/faults/harness/peer.hpp"

namespace kvferry::test {

struct PathCase {
  std::string name;
  Path path;
  Memory memory;

  friend std::ostream& operator<<(std::ostream& out, PathCase const& each) { return out << each.name; }
};

/// The two sides differ in memory order, chunk size and lanes. No timeout is set that a test could reach, so whatever
/// ends a transfer is what the test did to it.
class OnEveryPath : public testing::TestWithParam<PathCase> {
 protected:
  void SetUp() override {
    if (onGpu()) {
      KVFERRY_NEEDS_GPU();
    }
    sending.path = receiving.path = GetParam().path;
    sending.memory = receiving.memory = GetParam().memory;
    if (GetParam().path == Path::Tcp) sending.secret = receiving.secret = newTransferId();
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
                         PathCase{"GpuTcp", Path::Tcp, gpu}, PathCase{"Ucx", Path::Ucx, {}},
                         PathCase{"UcxTcp", Path::UcxTcp, {}}, PathCase{"GpuDirect", Path::Direct, gpu},
                         PathCase{"GpuUcx", Path::Ucx, gpu}, PathCase{"GpuUcxTcp", Path::UcxTcp, gpu},
                         PathCase{"GpuNccl", Path::Nccl, gpu});
}

}  // namespace kvferry::test
