// replay --nodes: how much a fleet reuses of what one shared cache would.

#include <array>
#include <nlohmann/json.hpp>

#include "cli/table.hpp"
#include "kvferry/detail/fail.hpp"
#include "replay/fleet_node.hpp"
#include "replay/replay.hpp"

namespace kvferry::benchmarks {
namespace {

/// Reuse does not depend on the model, and with this one a long trace fits in memory.
constexpr char const* kFleetModel = "layers=2,kv_heads=4,head_size=4";

/// The nodes take these TP sizes and block sizes in turn.
constexpr std::array<std::pair<std::uint32_t, std::uint32_t>, 4> kNodeShapes{{{1, 16}, {2, 32}, {4, 64}, {2, 48}}};
constexpr Tokens kLargestBlock = 64;

/// --cache-size, or else room for a node's share of the trace and for the pins of a look-up.
Tokens tokensOfANode(ReplayOptions const& options, CacheSpec const& spec, Workload const& workload) {
  if (options.cacheBytes) {
    auto const tokens = KvCacheManager::capacityFor(spec, {.capacity = *options.cacheBytes, .stagingBytes = 0}).tokens;
    if (tokens >= 2 * (workload.longest() + kLargestBlock)) return tokens;
    detail::fail(ErrorCode::OutOfMemory,
                 "--cache-size holds {} tokens, and a node needs twice the longest request, which has {}", tokens,
                 workload.longest());
  }
  std::vector<Tokens> shares(*options.nodes - (options.killAfter ? 1 : 0));
  for (std::size_t i = 0; i < workload.requests.size(); ++i)
    shares[i % shares.size()] += workload.requests[i].tokens + kLargestBlock;
  return std::ranges::max(shares) + 2 * workload.longest();
}

Tokens reusedBySharedCache(Workload const& workload, Tokens capacity) {
  KvCacheManager cache(CacheSpec::attention(1, 1, 1, KvDtype::Fp16),
                       {.tokens = capacity, .blockSize = kNodeShapes.front().second});
  for (std::size_t i = 0; i < workload.requests.size(); ++i) cache.allocate(workload.tokenIds(i)).markComputed();
  return cache.stats().reusedTokens;
}

std::deque<FleetNode> startFleet(ReplayOptions const& options, tools::ModelOptions const& model, Tokens tokens) {
  std::vector<std::string> flags{"--model=" + model.model, fmt::format("--cache-tokens={}", tokens),
                                 fmt::format("--path={}", toString(options.pair.transceiver.path)), "--lanes=1"};
  if (!options.directory.empty()) flags.push_back("--directory=" + options.directory);
  if (model.kvDtype) flags.push_back(fmt::format("--kv-dtype={}", toString(*model.kvDtype)));
  std::deque<FleetNode> nodes;
  for (unsigned i = 0; i < *options.nodes; ++i) {
    auto const [tp, blockSize] = kNodeShapes[i % kNodeShapes.size()];
    Topology topology{.tp = tp};
    try {
      Shard::of(model.spec(), topology, 0);
    } catch (Error const&) {
      topology = {};  // The model's heads do not divide that way, and the report shows it.
    }
    auto own = flags;
    if (!options.directory.empty()) own.push_back("--node=" + newTransferId());
    nodes.emplace_back(topology, blockSize, own);
    if (!options.directory.empty()) nodes.back().awaitDirectory();
  }
  return nodes;
}

void dealRequests(ReplayOptions const& options, Workload const& workload, std::deque<FleetNode>& nodes) {
  auto const salt = "replay-" + newTransferId();
  auto alive = nodes.size();
  for (std::size_t i = 0; i < workload.requests.size(); ++i) {
    if (i == options.killAfter) nodes[--alive].kill();
    auto& node = nodes[i % alive];
    // Nobody tells them of the node that has died.
    std::vector<std::vector<Descriptor>> peers(options.directory.empty() ? 0 : 1);
    for (auto const& other : nodes) {
      if (options.directory.empty() && &other != &node) peers.push_back(other.descriptors());
    }
    node.serve(workload.tokenIds(i), workload.content(i), salt, peers);
  }
}

nlohmann::ordered_json fieldsOf(TokenSources const& totals) {
  return {{"requests", totals.requests},
          {"local_tokens", totals.local},
          {"fetched_tokens", totals.fetched},
          {"computed_tokens", totals.computed},
          {"failed_fetches", totals.failedFetches},
          {"checked_bytes", totals.checkedBytes},
          {"wrong_bytes", totals.wrongBytes}};
}

void printFleetAsJson(std::deque<FleetNode> const& nodes, TokenSources const& all, Tokens shared) {
  auto json = fieldsOf(all);
  json["shared_cache_tokens"] = shared;
  for (auto const& node : nodes) {
    auto& line = json["nodes"].emplace_back(fieldsOf(node.totals()));
    line["parallel"] = node.topology().toString();
    line["block_size"] = node.blockSize();
  }
  printJson(json);
}

void printFleetAsTable(std::deque<FleetNode> const& nodes, TokenSources const& all, Tokens shared) {
  using tools::withCommas;
  tools::Table table("lr");
  table.add({"Node", "Requests", "Reused locally", "Fetched", "Computed"});
  auto const add = [&](std::string name, TokenSources const& totals) {
    table.add({std::move(name), withCommas(totals.requests), withCommas(totals.local), withCommas(totals.fetched),
               withCommas(totals.computed)});
  };
  for (auto const& node : nodes)
    add(fmt::format("{}, {} tokens a block", node.topology().toString(), node.blockSize()), node.totals());
  add("All", all);
  add("One shared cache",
      {.requests = all.requests, .local = shared, .computed = all.local + all.fetched + all.computed - shared});
  table.print();
  if (shared != 0) {
    fmt::print("\nThe nodes reused {:.1f}% of what one shared cache of the same total size does.",
               100.0 * static_cast<double>(all.local + all.fetched) / static_cast<double>(shared));
  }
  fmt::print("\n{} fetches failed. {} were checked, and {} bytes were wrong.\n", all.failedFetches,
             formatBytes(all.checkedBytes), all.wrongBytes);
}

}  // namespace

void replayOnFleet(ReplayOptions const& options, Workload const& workload) {
  auto model = options.pair.model;
  if (!options.modelGiven) model.model = kFleetModel;
  auto const spec = model.spec();
  if (!std::ranges::all_of(spec.groups, [](GroupSpec const& group) { return group.retention == Retention::All; })) {
    detail::fail(ErrorCode::Unsupported, "--nodes needs a model whose layers all keep every token");
  }
  if (std::ranges::any_of(workload.requests, [](TraceRequest const& request) { return request.runs.empty(); })) {
    detail::fail(ErrorCode::InvalidArgument,
                 "--nodes needs a trace that tells which prompts share a prefix, as Mooncake's hash_ids do");
  }
  if (options.killAfter && options.nodes == 1U)
    detail::fail(ErrorCode::InvalidArgument, "--kill-after needs two nodes or more");

  auto const tokens = tokensOfANode(options, spec, workload);
  auto const shared = reusedBySharedCache(workload, tokens * *options.nodes);
  auto nodes = startFleet(options, model, tokens);
  dealRequests(options, workload, nodes);

  TokenSources all;
  for (auto const& node : nodes) all += node.totals();
  options.pair.json ? printFleetAsJson(nodes, all, shared) : printFleetAsTable(nodes, all, shared);
  if (all.wrongBytes != 0) detail::fail(ErrorCode::Corrupt, "{} bytes were wrong", all.wrongBytes);
}

}  // namespace kvferry::benchmarks
