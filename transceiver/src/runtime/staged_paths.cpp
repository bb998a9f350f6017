#include "runtime/staged_paths.hpp"

#include <algorithm>
#include <array>

namespace kvferry::detail::transceiver {
namespace {

std::unique_ptr<Transport> createTcp(Transport::Options const& options, UcxOptions const& /*ucx*/) {
  return makeTcpTransport(options);
}
std::unique_ptr<Transport> createNccl(Transport::Options const& options, UcxOptions const& /*ucx*/) {
  return makeNcclTransport(options);
}

template <bool UcxOptions::* Restriction>
std::unique_ptr<Transport> createRestrictedUcx(Transport::Options const& options, UcxOptions const& ucx) {
  auto restricted = ucx;
  restricted.*Restriction = true;
  return makeUcxTransport(options, restricted);
}

/// In the order of their options.
constexpr std::array kStagedPaths{
    StagedPath{.option = Path::Auto,
               .carrier = Carrier::UcxWithoutTcp,
               .protocol = "ucx",
               .start = StagedPath::Start::IfPossible,
               .slots = SlotMemory::Either,
               .create = createRestrictedUcx<&UcxOptions::withoutTcp>},
    StagedPath{.option = Path::Auto, .carrier = Carrier::Tcp, .protocol = "tcp", .create = createTcp},
    StagedPath{.option = Path::Auto,
               .carrier = Carrier::Ucx,
               .protocol = "ucx",
               .start = StagedPath::Start::OnDemand,
               .create = makeUcxTransport},
    StagedPath{.option = Path::Ucx,
               .carrier = Carrier::Ucx,
               .protocol = "ucx",
               .slots = SlotMemory::Either,
               .create = makeUcxTransport},
    StagedPath{.option = Path::UcxTcp,
               .carrier = Carrier::Ucx,
               .protocol = "ucx",
               .create = createRestrictedUcx<&UcxOptions::tcpOnly>},
    StagedPath{.option = Path::Nccl,
               .carrier = Carrier::Nccl,
               .protocol = "nccl",
               .slots = SlotMemory::Gpu,
               .registersSlots = false,
               .lanes = 1,
               .chunkBytes = 8_MiB,
               .create = createNccl},
    StagedPath{.option = Path::Tcp, .carrier = Carrier::Tcp, .protocol = "tcp", .create = createTcp},
};

static_assert(std::ranges::is_sorted(kStagedPaths, {}, &StagedPath::option));

}  // namespace

std::span<StagedPath const> stagedPathsFor(Path option) {
  return {std::ranges::lower_bound(kStagedPaths, option, {}, &StagedPath::option),
          std::ranges::upper_bound(kStagedPaths, option, {}, &StagedPath::option)};
}

}  // namespace kvferry::detail::transceiver
