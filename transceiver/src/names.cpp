#include <array>

#include "kvferry/detail/fail.hpp"
#include "kvferry/status.hpp"

namespace kvferry {
namespace {

constexpr std::array<std::string_view, 6> kPaths{"auto", "direct", "ucx", "ucx-tcp", "nccl", "tcp"};

}  // namespace

std::string_view toString(Path path) noexcept { return kPaths[static_cast<std::size_t>(path)]; }

Path parsePath(std::string_view name) {
  for (std::size_t i = 0; i < kPaths.size(); ++i) {
    if (kPaths[i] == name) return static_cast<Path>(i);
  }
  detail::fail(ErrorCode::InvalidArgument, "'{}' is not a path: use auto, direct, tcp, ucx, ucx-tcp or nccl",
               detail::printable(name));
}

std::string_view toString(TransferKind kind) noexcept { return kind == TransferKind::Offer ? "offer" : "fetch"; }

std::string_view toString(Stage stage) noexcept {
  constexpr std::array<std::string_view, 4> kStages{"pack", "wire", "unpack", "copy"};
  return kStages[static_cast<std::size_t>(stage)];
}

}  // namespace kvferry
