#include "harness/gpu.hpp"

#include "kvferry/detail/cuda.hpp"
#include "kvferry/error.hpp"

namespace kvferry::benchmarks {
namespace {

[[noreturn]] void refuse() { throw Error(ErrorCode::Unsupported, detail::cuda::whyUnavailable()); }

}  // namespace

std::unique_ptr<CellVisitor> gpuCellVisitor(Memory /*gpu*/) { refuse(); }

std::string cudaVersion() { refuse(); }

}  // namespace kvferry::benchmarks
