#include "kvferry/link.hpp"

#include <array>

#include "kvferry/detail/fail.hpp"

namespace kvferry {
namespace {

constexpr std::array<std::string_view, 6> kNames{"none", "cuda-ipc", "shared-memory", "rdma", "nccl", "tcp"};

}  // namespace

std::string_view toString(Link link) noexcept { return kNames[static_cast<std::size_t>(link)]; }

Link parseLink(std::string_view name) {
  for (std::size_t i = 0; i < kNames.size(); ++i) {
    if (kNames[i] == name) return static_cast<Link>(i);
  }
  detail::fail(ErrorCode::InvalidArgument, "'{}' is not a link: use cuda-ipc, shared-memory, rdma, nccl or tcp",
               detail::printable(name));
}

}  // namespace kvferry
