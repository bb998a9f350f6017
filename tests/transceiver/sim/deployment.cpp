#include "transceiver/sim/deployment.hpp"

#include "support/reference.hpp"
#include "transceiver/sim/pool.hpp"

namespace kvferry::sim {
namespace {

GroupSpec randomGroup(Dice& dice, CacheSpec const& spec, unsigned scale) {
  GroupSpec group{.name = fmt::format("g{}", spec.groups.size())};
  for (std::uint32_t layer = 0; layer < spec.layers; ++layer) {
    if (!dice.oneIn(4)) group.layers.push_back(layer);
  }
  if (group.layers.empty()) group.layers.push_back(0);
  for (auto part = dice.between(1, 2); part > 0; --part) {
    group.parts.push_back(
        {fmt::format("p{}", part), dice.among({1U, 2U, 2U, 4U}), scale * dice.among({8U, 11U, 16U}), "bf16"});
  }
  using enum Retention;
  group.retention = spec.groups.empty() ? dice.among({All, All, All, Window}) : dice.among({Window, State, Cross});
  if (group.retention == Window) {
    group.window = dice.between(1, 5);
    group.sinkTokens = dice.between(0, 1);
  }
  return group;
}

Topology randomTopology(Dice& dice, std::uint32_t layers, bool generates) {
  Topology topology;
  for (auto doublings = dice.among({0, 0, 0, 0, 1, 1, 1, 1, 1, 2}); doublings > 0; --doublings) {
    if (generates && dice.oneIn(4)) {
      topology.cp *= 2;
      topology.cpInterleave = dice.between(0, 2);
    } else if (topology.pp * 2 <= layers && dice.oneIn(3)) {
      topology.pp *= 2;
    } else {
      topology.tp *= 2;
    }
  }
  topology.attentionDp = topology.tp > 1 && dice.oneIn(5);
  return topology;
}

}  // namespace

Deployment::Deployment(Dice& dice) : wedges(dice.oneIn(25)), peerTimeout(wedges ? 4s : 100ms) {
  hasSecret = dice.oneIn(2);
  scale = dice.oneIn(10) ? PlacedCell::kMaxBytes / 16 : 1;
  byteTime = dice.among<Duration>({0ns, 10ns, 300ns}) / scale;
  spec = {.model = "sim", .layers = dice.between(1, 3)};
  for (auto groups = dice.among({1, 1, 2}); groups > 0; --groups) spec.groups.push_back(randomGroup(dice, spec, scale));

  auto const addNode = [&](std::string_view name, bool generates, bool strict) {
    auto const topology = randomTopology(dice, spec.layers, generates);
    auto const blockSize = dice.between(1, 4);
    auto const usualPath = strict && dice.oneIn(2) ? Path::Direct : Path::Auto;
    std::vector<Host*> node;
    for (Rank rank = 0; rank < topology.ranks(); ++rank) {
      node.push_back(&hosts.emplace_back(
          Host{.address = fmt::format("{}{}:1", name, rank),
               .topology = topology,
               .rank = rank,
               .order = dice.among({detail::MemoryOrder::TokenMajor, detail::MemoryOrder::LayersInBlock}),
               .blockSize = blockSize,
               .path = generates && dice.oneIn(4) ? dice.among({Path::Ucx, Path::Tcp}) : usualPath,
               .exportable = !dice.oneIn(4),
               .strict = strict,
               .checksum = dice.oneIn(3),
               .hasRdma = !dice.oneIn(3),
               .rdmaFails = dice.oneIn(6),
               .trusted = dice.oneIn(2) ? std::vector{dice.among({Link::Rdma, Link::Tcp})} : std::vector<Link>{},
               .lanes = dice.between(1, 3),
               .slots = dice.among({1U, 2U, 3U, 6U}),
               .chunkBytes = scale * dice.among({100U, 256U, 512U, 1024U}),
               .segmentEntries = dice.among({1U, 2U, 1000U}),
               .boardSlots = dice.among({0U, 1U, 4U}),
               .packsAhead = dice.oneIn(2),
               .leastWindow = dice.among({1U, 8U}),
               .compression = dice.among({Compression::Off, Compression::Auto, Compression::On, Compression::On})}));
    }
    return node;
  };
  context = addNode("context", false, false);
  generation.push_back(addNode("first", true, false));
  generation.push_back(addNode("second", true, dice.oneIn(12)));
}

std::vector<Host*> Deployment::place(std::vector<Host*> const& node, Dice& dice) {
  auto const& topology = node.front()->topology;
  auto const index = dice.between(0, topology.tp - 1);
  auto placed = node;
  std::erase_if(placed, [&](Host const* host) {
    return topology.attentionDp && test::ReferenceRank{topology, host->rank}.tpIndex() != index;
  });
  return placed;
}

}  // namespace kvferry::sim
