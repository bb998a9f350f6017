#include "nccl/library.hpp"

namespace kvferry::detail::transport::nccl {

constexpr char const* kNoNccl = "NCCL needs a build of kvferry with CUDA";

std::string loadedVersion() { throw Error(ErrorCode::Unsupported, kNoNccl); }
std::shared_ptr<Library> loadLibrary(Memory /*gpu*/) { throw Error(ErrorCode::Unsupported, kNoNccl); }

}  // namespace kvferry::detail::transport::nccl
