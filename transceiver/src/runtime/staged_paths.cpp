#include "runtime/staged_paths.hpp"

#include <algorithm>
#include <array>

namespace kvferry::detail::transceiver {
namespace {

constexpr std::array kStagedPaths{
    StagedPath{
        .path = Path::Ucx,
        .protocol = "ucx",
        .slots = SlotMemory::Either,
        .create = [](Transport::Options const& options, UcxOptions ucx) { return makeUcxTransport(options, ucx); }},
    StagedPath{.path = Path::UcxTcp,
               .protocol = "ucx",
               .slots = SlotMemory::Host,
               .create =
                   [](Transport::Options const& options, UcxOptions ucx) {
                     ucx.tcpOnly = true;
                     return makeUcxTransport(options, ucx);
                   }},
    StagedPath{.path = Path::Nccl,
               .protocol = "nccl",
               .slots = SlotMemory::Gpu,
               .registersSlots = false,
               .lanes = 1,
               .chunkBytes = 8_MiB,
               .window = 10,
               .create = [](Transport::Options const& options, UcxOptions) { return makeNcclTransport(options); }},
};

}  // namespace

StagedPath const* stagedPathFor(Path path) {
  if (path == Path::Auto) return &kStagedPaths.front();
  auto const* const row = std::ranges::find(kStagedPaths, path, &StagedPath::path);
  return row == kStagedPaths.end() ? nullptr : row;
}

}  // namespace kvferry::detail::transceiver
