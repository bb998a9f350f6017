#include "serve/placement.hpp"

#include "cli/command.hpp"
#include "kvferry/detail/address.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"

namespace kvferry::tools {
namespace {

constexpr std::uint64_t kLastPort = 65535;

std::uint16_t movePort(std::uint64_t port, std::uint64_t offset) {
  if (port + offset > kLastPort) {
    detail::fail(ErrorCode::InvalidArgument, "port {} plus this local rank's offset of {} is above {}", port, offset,
                 kLastPort);
  }
  return static_cast<std::uint16_t>(port + offset);
}

void moveAddress(std::string& text, unsigned offset) {
  if (text.empty()) return;
  auto address = detail::Address::parse(text);
  if (address.port == 0) return;
  address.port = movePort(address.port, offset);
  text = address.toString();
}

/// Each local rank gets a range of the same width, after the one before.
void moveRange(std::string& text, unsigned localRank) {
  if (text.empty()) return;
  auto const dash = text.find('-');
  auto const first = parseWholeNumber(text.substr(0, dash), 1, kLastPort);
  auto const last = dash == std::string::npos ? first : parseWholeNumber(text.substr(dash + 1), first, kLastPort);
  auto const offset = (last - first + 1) * localRank;
  text = fmt::format("{}-{}", movePort(first, offset), movePort(last, offset));
}

}  // namespace

void placeRank(detail::ServerOptions& options, detail::LauncherRank const& launched) {
  auto const ranks = options.cache.topology.ranks();
  options.cache.rank = launched.rank % ranks;
  if (launched.size != ranks) {
    detail::log(detail::LogLevel::Warning,
                "{} started {} processes and --parallel has {} ranks: process {} takes rank {}", launched.launcher,
                launched.size, ranks, launched.rank, options.cache.rank);
  }
  for (auto* const address : {&options.http, &options.transceiver.listen, &options.transceiver.advertise}) {
    moveAddress(*address, launched.localRank);
  }
  moveRange(options.transceiver.dataPorts, launched.localRank);
}

Memory deviceFor(Memory first, detail::LauncherRank const& launched) {
  if (!first.isCuda() || detail::cuda::deviceCount() == 1) return first;
  return Memory::cuda(first.device() + static_cast<int>(launched.localRank));
}

}  // namespace kvferry::tools
