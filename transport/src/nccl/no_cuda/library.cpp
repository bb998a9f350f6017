#include "nccl/library.hpp"

namespace kvferry::detail::nccl {

std::string loadedVersion() { throw Error(ErrorCode::Unsupported, "NCCL needs a build of kvferry with CUDA"); }

std::shared_ptr<Library> loadLibrary(Memory /*gpu*/) {
  loadedVersion();
  return nullptr;
}

}  // namespace kvferry::detail::nccl
