#include "machine/handshake.hpp"

#include "kvferry/detail/fail.hpp"
#include "ticket_checks.hpp"

namespace kvferry::detail::transceiver {
namespace {

CacheSpec checkedSpec(wire::Identity const& identity) {
  try {
    auto spec = CacheSpec::fromJson(identity.spec);
    check(identity.descriptor);
    Shard::of(spec, identity.descriptor.topology, identity.descriptor.rank);
    if (identity.blockSizes.size() != spec.groups.size()) fail(ErrorCode::Protocol, "not one block size a group");
    return spec;
  } catch (Error const& error) {
    fail(ErrorCode::Protocol, "the peer's description of itself is unusable: {}", error.what());
  }
}

}  // namespace

void requireCompatible(wire::Identity const& context, wire::Identity const& generation) {
  auto const spec = checkedSpec(context);
  requireSameSpec(spec, checkedSpec(generation));
  auto const offered = Shard::of(spec, context.descriptor.topology, context.descriptor.rank);
  auto const wanted = Shard::of(spec, generation.descriptor.topology, generation.descriptor.rank);
  for (std::size_t i = 0; i < spec.groups.size(); ++i) {
    // A stage without the group's layers may have no tensor to take a block size from.
    if (offered.groups[i].layers.empty() || wanted.groups[i].layers.empty()) continue;
    if (spec.groups[i].tiled && context.blockSizes[i] != generation.blockSizes[i]) {
      fail(ErrorCode::Mismatch,
           "group '{}' is stored in opaque tiles, which need equal block sizes: the context side has {} and the "
           "generation side {}",
           printable(spec.groups[i].name), context.blockSizes[i], generation.blockSizes[i]);
    }
  }
}

wire::Identity identityOf(Layout const& layout) {
  wire::Identity identity{.descriptor = {.topology = layout.topology, .rank = layout.rank},
                          .spec = layout.spec.toJson(),
                          .gpu = layout.memory.isCuda()};
  for (auto const& group : layout.groups) identity.blockSizes.push_back(group.blockSize);
  return identity;
}

}  // namespace kvferry::detail::transceiver
