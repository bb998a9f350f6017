#include "kvferry/link.hpp"

#include <array>

#include "kvferry/detail/fail.hpp"

namespace kvferry {
namespace {

constexpr std::array<std::string_view, 6> kNames{"none", "cuda-ipc", "shared-memory", "rdma", "nccl", "tcp"};

}  // namespace

std::string_view toString(Link link) noexcept { return kNames[static_cast<std::size_t>(link)]; }

Link parseLink(std::string_view name) {
  if (name == toString(Link::None)) return Link::None;
  return static_cast<Link>(1 + detail::parseName<int>("a link", name, std::span(kNames).subspan(1)));
}

}  // namespace kvferry
