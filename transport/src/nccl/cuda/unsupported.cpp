#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/ucx_settings.hpp"

namespace kvferry::detail {

NcclDescription describeNccl() { return {.whyUnavailable = "this build of kvferry has no NCCL support"}; }

std::unique_ptr<Transport> Transport::nccl(Options const& /*options*/) {
  fail(ErrorCode::Unsupported, "NCCL needs a GPU, and {}", describeNccl().whyUnavailable);
}

}  // namespace kvferry::detail
