#include "copy/copiers.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::kvcache {

std::unique_ptr<Copier> makeCudaCopier(Memory gpu, Copier::Tables /*tables*/) {
  fail(ErrorCode::Unsupported, "cannot copy on {}: {}", gpu.toString(), cuda::whyUnavailable());
}

}  // namespace kvferry::detail::kvcache
