#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "cli/model_options.hpp"
#include "cli/table.hpp"
#include "commands.hpp"
#include "kvferry/detail/plan.hpp"
#include "kvferry/detail/pool_layout.hpp"

namespace kvferry::tools {
namespace {

using detail::Box;
using Json = nlohmann::ordered_json;

/// A wider matrix would wrap, and the list above it says the same.
constexpr std::size_t kMaxColumns = 16;

struct PlanArguments {
  ModelOptions model;
  Topology context;
  Topology generation;
  Tokens tokens = 8192;
  Tokens crossTokens = 0;
  std::uint32_t blockSize = 16;
  bool json = false;
};

/// Every generation rank's plan, put together.
struct CombinedPlan {
  CacheSpec spec;
  std::vector<Rank> contextRanks;
  std::vector<Rank> generationRanks;
  std::map<std::pair<Rank, Rank>, std::vector<Box>> boxes;  ///< By context rank, then generation rank.
  std::map<Rank, Rank> releasers;                           ///< Of the context ranks that none reads.
  Bytes bytes = 0;
};

CombinedPlan combinePlans(PlanArguments const& arguments) {
  // Under attention DP a request lives on one TP index, and the first stands for all.
  CombinedPlan combined{.spec = arguments.model.spec(),
                        .contextRanks = detail::holdersOf(arguments.context, 0),
                        .generationRanks = detail::holdersOf(arguments.generation, 0)};
  Layout receiver{.spec = combined.spec, .topology = arguments.generation};
  Blocks request{.tokens = arguments.tokens};
  auto const blockSize = detail::blockSizeFrom(combined.spec, arguments.blockSize);
  for (auto const& group : combined.spec.groups) {
    receiver.groups.push_back({.blockSize = group.retention == Retention::State ? 1 : blockSize / group.tokensPerCell});
    request.tables.push_back({.tokens = arguments.crossTokens});
  }
  for (Rank const rank : combined.generationRanks) {
    receiver.rank = rank;
    auto plan = detail::makePlan(receiver, request, 0, arguments.context, combined.contextRanks);
    for (auto& source : plan.sources) {
      combined.bytes += detail::bytesOf(combined.spec, source.boxes);
      combined.boxes[{source.rank, rank}] = std::move(source.boxes);
    }
    for (Rank const unread : plan.unread) combined.releasers[unread] = rank;
  }
  return combined;
}

std::vector<std::uint32_t> modelLayersOf(GroupSpec const& group, Box const& box) {
  return {group.layers.begin() + box.layers.begin, group.layers.begin() + box.layers.end};
}

Json toJson(CacheSpec const& spec, Box const& box) {
  auto const& group = spec.groups[box.group];
  auto const& set = box.tokens;
  return {{"group", group.name},
          {"part", group.parts[box.part].name},
          {"layers", modelLayersOf(group, box)},
          {"heads", {{"begin", box.heads.begin}, {"end", box.heads.end}}},
          {"tokens",
           {{"begin", set.start},
            {"end", set.end},
            {"run", set.run},
            {"period", set.period},
            {"phase", set.phase},
            {"count", set.count()}}},
          {"bytes", detail::bytesOf(spec, box)}};
}

void printAsJson(PlanArguments const& arguments, CombinedPlan const& combined) {
  Json transfers = Json::array();
  for (auto const& [ranks, boxes] : combined.boxes) {
    Json cells = Json::array();
    for (auto const& box : boxes) cells.push_back(toJson(combined.spec, box));
    transfers.push_back({{"context_rank", ranks.first},
                         {"generation_rank", ranks.second},
                         {"bytes", detail::bytesOf(combined.spec, boxes)},
                         {"boxes", std::move(cells)}});
  }
  Json unread = Json::array();
  for (auto const& [rank, releaser] : combined.releasers) {
    unread.push_back({{"context_rank", rank}, {"released_by", releaser}});
  }
  Json const plan{{"model", combined.spec.model},
                  {"context", arguments.context.toString()},
                  {"generation", arguments.generation.toString()},
                  {"tokens", arguments.tokens},
                  {"block_size", detail::blockSizeFrom(combined.spec, arguments.blockSize)},
                  {"bytes", combined.bytes},
                  {"transfers", std::move(transfers)},
                  {"unread", std::move(unread)}};
  fmt::print("{}\n", plan.dump(2, ' ', false, Json::error_handler_t::replace));
}

/// "4", "0-7", or "0-30 (16)" for 16 numbers with gaps between them.
std::string describe(std::uint32_t first, std::uint32_t last, std::uint32_t count) {
  if (count == 1) return std::to_string(first);
  return fmt::format("{}-{}{}", first, last, last - first + 1 == count ? "" : fmt::format(" ({})", count));
}

/// One line for the parts of a group that have the same heads and tokens.
void addLines(Table& table, CacheSpec const& spec, std::pair<Rank, Rank> ranks, std::vector<Box> boxes) {
  while (!boxes.empty()) {
    Box const box = boxes.front();
    auto const& group = spec.groups[box.group];
    std::string parts;
    Bytes bytes = 0;
    auto const differs = [&](Box const& other) {
      return other.group != box.group || other.heads != box.heads || other.tokens != box.tokens;
    };
    auto const alike = std::stable_partition(boxes.begin(), boxes.end(), differs);
    for (auto const& same : std::span(alike, boxes.end())) {
      parts += (parts.empty() ? "" : ",") + group.parts[same.part].name;
      bytes += detail::bytesOf(spec, same);
    }
    boxes.erase(alike, boxes.end());
    auto const layers = modelLayersOf(group, box);
    std::uint32_t const cells = box.tokens.count();
    std::uint32_t const each = group.tokensPerCell;
    table.add({std::to_string(ranks.first), std::to_string(ranks.second), group.name, parts,
               describe(layers.front(), layers.back(), box.layers.size()),
               describe(box.heads.begin, box.heads.end - 1, box.heads.size()),
               group.retention == Retention::State
                   ? "state"
                   : describe(box.tokens.at(0) * each, (box.tokens.at(cells - 1) + 1) * each - 1, cells * each),
               formatBytes(bytes)});
  }
}

void printMatrix(CombinedPlan const& combined) {
  Table table("lr");
  std::vector<std::string> heading{"To generation"};
  for (Rank const rank : combined.generationRanks) heading.push_back(std::to_string(rank));
  table.add(heading);
  for (Rank const from : combined.contextRanks) {
    std::vector<std::string> row{fmt::format("Context {}", from)};
    for (Rank const to : combined.generationRanks) {
      auto const route = combined.boxes.find({from, to});
      row.push_back(route == combined.boxes.end() ? "-" : formatBytes(detail::bytesOf(combined.spec, route->second)));
    }
    table.add(row);
  }
  fmt::print("\n{}", table.toString());
}

void printTables(PlanArguments const& arguments, CombinedPlan const& combined) {
  fmt::print("{} tokens from {} to {}: {} in all\n\n", withCommas(arguments.tokens), arguments.context.toString(),
             arguments.generation.toString(), formatBytes(combined.bytes));
  Table table("rrlllllr");
  table.add({"Context", "Generation", "Group", "Parts", "Layers", "Heads", "Tokens", "Size"});
  for (auto const& [ranks, boxes] : combined.boxes) addLines(table, combined.spec, ranks, boxes);
  table.print();
  if (combined.generationRanks.size() <= kMaxColumns) printMatrix(combined);

  std::string notes;
  for (auto const& [rank, releaser] : combined.releasers) {
    notes += fmt::format("Context rank {} is not read, and generation rank {} releases it.\n", rank, releaser);
  }
  if (arguments.context.attentionDp || arguments.generation.attentionDp) {
    notes += "Under attention DP a request lives on one TP index. This shows index 0.\n";
  }
  if (!notes.empty()) fmt::print("\n{}", notes);
}

}  // namespace

void declarePlan(Command& command) {
  command.name = "plan";
  command.help = "Show which context rank sends what to which generation rank";
  command.footer = "Example:\n  kvferry plan --model llama-3.1-8b --context tp=4,pp=2 --generation tp=2";
  auto& arguments = command.keep<PlanArguments>();
  arguments.model.declare(command);
  command.option("--context", arguments.context, "How the context side divides the model");
  command.option("--generation", arguments.generation, "How the generation side divides the model");
  command.option("--tokens", arguments.tokens, "The length of the request",
                 numberSyntax<Tokens>(1, detail::kMaxTokens));
  command.option("--cross-tokens", arguments.crossTokens, "The length of the input that cross attention reads",
                 numberSyntax<Tokens>(0, detail::kMaxTokens));
  command.option("--block-size", arguments.blockSize, "Tokens in a block on the generation side",
                 numberSyntax<std::uint32_t>(1, detail::kMaxTokens));
  command.flag("--json", arguments.json, "Print JSON");
  command.run = [&arguments] {
    auto const combined = combinePlans(arguments);
    (arguments.json ? printAsJson : printTables)(arguments, combined);
    return 0;
  };
}

}  // namespace kvferry::tools
