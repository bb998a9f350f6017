#include <array>

#include "kvferry/detail/fail.hpp"
#include "kvferry/status.hpp"
#include "kvferry/transceiver_options.hpp"

namespace kvferry {
namespace {

constexpr std::array<std::string_view, 6> kPaths{"auto", "direct", "ucx", "ucx-tcp", "nccl", "tcp"};
constexpr std::array<std::string_view, 3> kCompressions{"auto", "on", "off"};

}  // namespace

std::string_view toString(Path path) noexcept { return kPaths[static_cast<std::size_t>(path)]; }

Path parsePath(std::string_view name) { return detail::parseName<Path>("a path", name, kPaths); }

std::string_view toString(Compression compression) noexcept {
  return kCompressions[static_cast<std::size_t>(compression)];
}

Compression parseCompression(std::string_view name) {
  return detail::parseName<Compression>("a choice of compression", name, kCompressions);
}

std::string_view toString(TransferKind kind) noexcept { return kind == TransferKind::Offer ? "offer" : "fetch"; }

std::string_view toString(Stage stage) noexcept {
  constexpr std::array<std::string_view, 4> kStages{"pack", "wire", "unpack", "copy"};
  return kStages[static_cast<std::size_t>(stage)];
}

}  // namespace kvferry
