#include "kvferry/detail/copy_engine.hpp"

#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail {

EngineCalls CopyEngine::calls() { return EngineCalls::Pitched; }

std::unique_ptr<CopyEngine> CopyEngine::create(Memory gpu) {
  fail(ErrorCode::Unsupported, "cannot copy on {}: {}", gpu.toString(), cuda::whyUnavailable());
}

}  // namespace kvferry::detail
