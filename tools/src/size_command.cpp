#include <algorithm>
#include <nlohmann/json.hpp>

#include "cli/model_options.hpp"
#include "cli/table.hpp"
#include "commands.hpp"
#include "kvferry/detail/checked.hpp"
#include "kvferry/detail/model.hpp"
#include "kvferry/detail/pool_layout.hpp"
#include "kvferry/detail/text.hpp"
#include "kvferry/kv_cache_manager.hpp"
#include "kvferry/sizing.hpp"
#include "kvferry/transceiver_options.hpp"

namespace kvferry::tools {
namespace {

using detail::DtypeSource;

constexpr std::uint32_t kMaxBlockSize = 65536;

struct SizeArguments {
  ModelOptions model;
  KvCacheOptions cache{.memory = Memory::cuda(0)};
  std::optional<Tokens> crossTokens;
  std::optional<Bytes> cacheSize;
  bool json = false;
  bool printSpec = false;
};

/// The sizes that are reported, of the whole model or of one rank.
struct SizeFigures {
  Bytes token = 0;
  Bytes crossToken = 0;
  Bytes block = 0;
  Bytes state = 0;
  Bytes request = 0;
};

struct SizeReport {
  detail::ModelReading model;
  CacheSize size;
  SizeFigures whole;
  SizeFigures rank;  ///< Each is the largest over the ranks.
  StagingLimit staging;
  std::optional<CacheCapacity> capacity;  ///< Of the rank that fills first.
};

/// The most tokens of a request that CP gives to one rank.
Tokens tokensOnOneRank(KvCacheOptions const& cache) {
  Tokens const run = cache.topology.cpInterleave != 0 ? cache.topology.cpInterleave : cache.blockSize;
  auto const rounds = (cache.requestTokens - 1) / (run * cache.topology.cp) + 1;
  return std::min(cache.requestTokens, detail::checkedProduct(rounds, run));
}

SizeFigures figuresOf(CacheSize const& size, SizeArguments const& arguments, Tokens tokens) {
  Bytes block = 0;
  for (auto const& group : size.groups) {
    if (group.retention != Retention::All && group.retention != Retention::Window) continue;
    block = detail::checkedSum(block, group.blockBytes(arguments.cache.blockSize));
  }
  return {.token = size.bytesPerToken,
          .crossToken = size.crossBytesPerToken,
          .block = block,
          .state = size.stateBytesPerRequest,
          .request = size.bytesFor(tokens, arguments.crossTokens.value_or(0))};
}

SizeFigures largerOf(SizeFigures const& a, SizeFigures const& b) {
  return {std::max(a.token, b.token), std::max(a.crossToken, b.crossToken), std::max(a.block, b.block),
          std::max(a.state, b.state), std::max(a.request, b.request)};
}

SizeReport reportOn(detail::ModelReading model, SizeArguments const& arguments) {
  SizeReport report{.model = std::move(model)};
  auto const& spec = report.model.spec;
  auto cache = arguments.cache;
  report.size = sizeOf(spec);
  report.whole = figuresOf(report.size, arguments, cache.requestTokens);
  report.staging = stagingLimit(spec, cache.memory);

  cache.capacity = arguments.cacheSize.value_or(0);
  cache.stagingBytes = report.staging.in(cache.memory);
  cache.crossTokens = arguments.crossTokens.value_or(cache.crossTokens);
  // The ranks of one stage are all the same size.
  auto const& topology = cache.topology;
  for (std::uint32_t stage = 0; stage < topology.pp; ++stage) {
    cache.rank = stage * topology.tp * topology.cp;
    auto const size = sizeOf(spec, topology, cache.rank);
    report.rank = largerOf(report.rank, figuresOf(size, arguments, tokensOnOneRank(cache)));
    if (!arguments.cacheSize) continue;
    auto capacity = KvCacheManager::capacityFor(spec, cache);
    if (!report.capacity || capacity.tokens < report.capacity->tokens) report.capacity = std::move(capacity);
  }
  return report;
}

std::string_view nameOf(DtypeSource source) {
  if (source == DtypeSource::Caller) return "option";
  return source == DtypeSource::Config ? "config" : "default";
}

void printAsJson(SizeReport const& report, SizeArguments const& arguments) {
  auto const& spec = report.model.spec;
  auto const& cache = arguments.cache;
  nlohmann::ordered_json json;
  json["model"] = spec.model;
  json["layers"] = spec.layers;
  json["kv_dtype"] = detail::kvFormatOf(spec);
  json["kv_dtype_source"] = nameOf(report.model.dtypeSource);
  json["parallel"] = cache.topology.toString();
  json["ranks"] = cache.topology.ranks();
  json["block_size"] = cache.blockSize;
  json["tokens"] = cache.requestTokens;
  json["cross_tokens"] = arguments.crossTokens.value_or(0);
  for (auto const& [key, figure] : {std::pair{"bytes_per_token", &SizeFigures::token},
                                    {"cross_bytes_per_token", &SizeFigures::crossToken},
                                    {"bytes_per_block", &SizeFigures::block},
                                    {"state_bytes_per_request", &SizeFigures::state},
                                    {"bytes_for_tokens", &SizeFigures::request}}) {
    json[key] = report.whole.*figure;
    json[std::string(key) + "_per_rank"] = report.rank.*figure;
  }
  json["memory"] = cache.memory.toString();
  json["staging_bytes"] = report.staging.in(cache.memory);
  json["host_staging_bytes"] = report.staging.hostBytes;
  if (report.capacity) {
    json["cache_size"] = arguments.cacheSize.value_or(0);
    json["pool_bytes"] = report.capacity->poolBytes;
    json["tokens_that_fit"] = report.capacity->tokens;
    json["requests_that_fit"] = report.capacity->tokens / cache.requestTokens;
  }
  for (std::size_t g = 0; g < spec.groups.size(); ++g) {
    auto const& group = spec.groups[g];
    auto& entry = json["groups"].emplace_back();
    entry["name"] = group.name;
    entry["retention"] = toString(group.retention);
    entry["layers"] = group.layers.size();
    entry["window"] = group.window;
    entry["sink_tokens"] = group.sinkTokens;
    entry["tokens_per_cell"] = group.tokensPerCell;
    entry["bytes_per_block"] = report.size.groups[g].blockBytes(cache.blockSize);
  }
  fmt::print("{}\n", json.dump(2));
}

std::string describeType(detail::ModelReading const& model) {
  auto const& format = detail::kvFormatOf(model.spec);
  if (model.dtypeSource == DtypeSource::Caller) return format;
  auto const* origin =
      model.dtypeSource == DtypeSource::Config ? "from the model's config" : "as the config names none";
  return fmt::format("{}, {} (change it with --kv-dtype)", format, origin);
}

std::string describeRetention(GroupSpec const& group) {
  if (group.tokensPerCell != 1) return fmt::format("a cell for {} tokens", withCommas(group.tokensPerCell));
  if (group.chunked) return fmt::format("a chunk of {} tokens", withCommas(group.window));
  if (group.retention == Retention::All) return "every token";
  if (group.retention == Retention::State) return "one state a request";
  if (group.retention == Retention::Cross) return "every encoder token";
  auto const sinks = group.sinkTokens == 0 ? "" : fmt::format("first {} and ", withCommas(group.sinkTokens));
  return fmt::format("the {}last {} tokens", sinks, withCommas(group.window));
}

std::string describeParts(GroupSpec const& group) {
  return detail::joinEach(group.parts, ", ", [](PartSpec const& part) {
    return fmt::format("{} {} x {}", part.name, part.heads, part.cellBytes);
  });
}

void printModel(SizeReport const& report, SizeArguments const& arguments) {
  auto const& spec = report.model.spec;
  Table table;
  table.add({"Model", fmt::format("{}, {} layers", arguments.model.model, spec.layers)});
  table.add({"KV type", describeType(report.model)});
  table.add({"Parallel", arguments.cache.topology.toString()});
  table.add({});
  table.print();

  Table groups("lrl");
  groups.add({"Group", "Layers", "Keeps", "Parts (heads x bytes)"});
  for (auto const& group : spec.groups) {
    groups.add({group.name, std::to_string(group.layers.size()), describeRetention(group), describeParts(group)});
  }
  groups.add({});
  groups.print();
}

void printSizes(SizeReport const& report, SizeArguments const& arguments) {
  auto const& cache = arguments.cache;
  Table table("lr");
  table.add({"", "Whole model", "(bytes)", cache.topology.pp > 1 ? "Largest rank" : "One rank", "(bytes)"});
  auto const addRow = [&](std::string label, Bytes SizeFigures::* figure) {
    auto const whole = report.whole.*figure;
    auto const rank = report.rank.*figure;
    if (whole == 0) return;
    table.add({std::move(label), formatBytes(whole), withCommas(whole), formatBytes(rank), withCommas(rank)});
  };
  addRow("A token", &SizeFigures::token);
  addRow("An encoder token", &SizeFigures::crossToken);
  addRow(fmt::format("A block of {} tokens", cache.blockSize), &SizeFigures::block);
  addRow("State of a request", &SizeFigures::state);
  addRow(fmt::format("A request of {} tokens", withCommas(cache.requestTokens)), &SizeFigures::request);

  auto const addRankRow = [&](std::string label, Bytes bytes) {
    table.add({std::move(label), "", "", formatBytes(bytes), withCommas(bytes)});
  };
  if (cache.memory.isCuda()) addRankRow("Staging on the GPU", report.staging.gpuBytes);
  addRankRow("Staging on the host", report.staging.hostBytes);
  if (report.capacity) addRankRow("Pool", report.capacity->poolBytes);
  table.add({});
  table.print();
}

void printFit(SizeReport const& report, SizeArguments const& arguments) {
  if (!report.capacity) {
    fmt::print("Add --cache-size to see how many tokens fit.\n");
    return;
  }
  auto const tokens = report.capacity->tokens;
  fmt::print("In {} a rank, {} tokens fit{}: {} requests of {} tokens.\n", formatBytes(arguments.cacheSize.value_or(0)),
             withCommas(tokens), arguments.cache.topology.attentionDp ? " for each attention DP index" : "",
             withCommas(tokens / arguments.cache.requestTokens), withCommas(arguments.cache.requestTokens));
}

int runSize(SizeArguments arguments) {
  if (arguments.cacheSize == Bytes{0}) {
    detail::fail(ErrorCode::InvalidArgument, "--cache-size: a budget of 0 is too small for one block");
  }
  if (arguments.printSpec) {
    fmt::print("{}\n", arguments.model.spec().toJson());
    return 0;
  }
  auto model = detail::readModel(arguments.model.model, arguments.model.kvDtype);
  arguments.cache.blockSize = detail::blockSizeFrom(model.spec, arguments.cache.blockSize);
  auto const report = reportOn(std::move(model), arguments);
  if (arguments.json) {
    printAsJson(report, arguments);
    return 0;
  }
  printModel(report, arguments);
  printSizes(report, arguments);
  printFit(report, arguments);
  return 0;
}

}  // namespace

void declareSize(Command& command) {
  command.name = "size";
  command.help = "Show how much memory a model's KV cache takes, and how many tokens fit in a budget";
  command.footer = "Example: kvferry size --model llama-3.1-70b --parallel tp=4 --tokens 32768 --cache-size 60GiB";
  auto& arguments = command.keep<SizeArguments>();
  auto& cache = arguments.cache;
  arguments.model.declare(command);
  command.option("--parallel", cache.topology, "How ranks divide the model, such as tp=4,pp=2");
  command.option("--tokens", cache.requestTokens, "The length of a request", numberSyntax<Tokens>(1));
  command.option("--cross-tokens", arguments.crossTokens, "The length of its encoder input", numberSyntax<Tokens>(1));
  command.option("--block-size", cache.blockSize, "Tokens in a block", numberSyntax<std::uint32_t>(1, kMaxBlockSize));
  command.option("--cache-size", arguments.cacheSize, "One rank's budget for its pool and staging", sizeSyntax());
  command.option("--memory", cache.memory, "Where the cache would be: host or cuda. No GPU is needed");
  command.flag("--json", arguments.json, "Print one JSON object");
  command.flag("--print-spec", arguments.printSpec, "Print only the cache spec, to edit and pass as --model");
  command.run = [&arguments] { return runSize(arguments); };
}

}  // namespace kvferry::tools
