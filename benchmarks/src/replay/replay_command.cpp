#include <algorithm>
#include <array>

#include "harness/servers.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/plan.hpp"
#include "replay/replay.hpp"

namespace kvferry::benchmarks {
namespace {

constexpr std::size_t kBuiltInRequests = 48;
constexpr std::size_t kMostRequests = 100'000'000;

Workload loadWorkload(ReplayOptions const& options) {
  if (!options.trace.empty()) {
    return readTrace(options.trace, {.limit = options.requests.value_or(kMostRequests),
                                     .columns = options.columns.value_or(TraceColumns{}),
                                     .timeUnit = options.timeUnit,
                                     .hashTokens = options.hashTokens,
                                     .needsTimes = options.paced(),
                                     .needsHashes = options.prefixReuse});
  }
  if (options.columns || options.timeUnit) {
    detail::fail(ErrorCode::InvalidArgument, "--columns and --time-unit describe a trace, but none is given");
  }
  auto workload = Workload::builtIn(options.requests.value_or(kBuiltInRequests));
  if (!options.prefixReuse) {
    for (auto& request : workload.requests) request.runs.clear();
  }
  return workload;
}

ReplayResult play(BenchmarkRank const& self, ReplayOptions const& options, Workload const& workload, std::string model,
                  CacheSpec const& spec, std::unique_ptr<RankCache> cache) {
  ReplayResult result{.setup = RunSetup::gather(self, std::move(model), spec),
                      .workload = options.trace.empty() ? "built-in" : options.trace,
                      .traceInfo = workload.traceInfo,
                      .throughServers = options.servers || !options.contextServers.empty(),
                      .tokens = workload.totalTokens()};
  runWorkload(self, options, workload, spec.layers, *cache, result);
  result.staging = StagingSummary::gather(self, cache->staging());
  if (!options.pair.traceFile.empty()) writeTrace(self, cache->takeTrace(), options.pair.traceFile);
  return result;
}

ServerCacheOptions serverCacheOptions(BenchmarkRank const& self, ReplayOptions const& options) {
  return {.salt = self.world.broadcast("replay-" + newTransferId()),
          .attach = options.attach,
          .values = self.values,
          .client = options.clientOptions()};
}

ReplayResult playOnOwnCaches(ProcessGroup& world, ReplayOptions const& options, Workload const& workload) {
  BenchmarkRank const self(world, options.pair, options.pair.context(), options.pair.generation());
  auto const plan = planCache(self, options, workload);
  std::optional<RankServer> server;
  if (options.servers) server.emplace(self, plan.model, plan.cache);
  auto cache = server ? makeServerCache(server->url(), serverCacheOptions(self, options), workload)
                      : makeLocalCache(self, plan.spec, plan.cache, workload);
  auto result = play(self, options, workload, plan.model.model, plan.spec, std::move(cache));
  if (server) server->stop();
  return result;
}

ReplayResult playOnRunningServers(ProcessGroup& world, ReplayOptions const& options, Workload const& workload,
                                  RunningServers const& servers) {
  // The servers' GPUs need not be on this host.
  BenchmarkRank const self(world, options.pair, {.topology = servers.context.topology},
                           {.topology = servers.generation.topology});
  auto cache = makeServerCache(servers.urls.at(world.rank()), serverCacheOptions(self, options), workload);
  auto result = play(self, options, workload, servers.spec.model, servers.spec, std::move(cache));
  result.setup.compression = "as the servers have it";
  result.setup.context = servers.context;
  result.setup.generation = servers.generation;
  return result;
}

/// Refuses the options that would have no effect on `what`.
void refuseAllBut(tools::Command& command, std::initializer_list<std::string_view> applying, std::string_view what) {
  constexpr std::array<std::string_view, 6> kAlwaysApply{"trace",  "--requests", "--hash-tokens",
                                                         "--json", "--columns",  "--time-unit"};
  for (auto const& option : command.options()) {
    if (!option.given || std::ranges::count(kAlwaysApply, option.name) + std::ranges::count(applying, option.name) != 0)
      continue;
    detail::fail(ErrorCode::InvalidArgument, "{} does not apply to {}", option.name, what);
  }
}

int runReplay(tools::Command& command, ReplayOptions& options) {
  options.modelGiven = command.given("--model");
  if (options.nodes) {
    refuseAllBut(
        command,
        {"--nodes", "--directory", "--kill-after", "--model", "--kv-dtype", "--cache-size", "--path", "--servers"},
        "--nodes");
    replayOnFleet(options, loadWorkload(options));
    return 0;
  }
  if (!options.directory.empty() || options.killAfter)
    detail::fail(ErrorCode::InvalidArgument, "--directory and --kill-after need --nodes");
  std::optional<RunningServers> running;
  Workload workload;
  checkBeforeLaunch([&] {
    if (options.speed && *options.speed <= 0) detail::fail(ErrorCode::InvalidArgument, "--speed must be above 0");
    if (!options.contextServers.empty() || !options.generationServers.empty()) {
      refuseAllBut(command,
                   {"--stream", "--in-flight", "--pace", "--speed", "--prefix-reuse", "--trace-out", "--context-server",
                    "--generation-server", "--attach", "--data", "--insecure"},
                   "running servers, which have their own settings");
      running = RunningServers::survey(options);
    }
    options.pair.validate(running ? running->spec : options.pair.model.spec());
    if (willBeRankZero()) workload = loadWorkload(options);
  });

  auto launchOptions = options.pair.launchOptions();
  if (running) launchOptions.size = static_cast<unsigned>(running->urls.size());
  std::optional<ReplayResult> result;
  runOnAllRanks(launchOptions, [&](ProcessGroup& world) {
    workload.broadcast(world);
    auto played =
        running ? playOnRunningServers(world, options, workload, *running) : playOnOwnCaches(world, options, workload);
    if (world.rank() == 0) result = std::move(played);
  });
  if (result) printReplay(*result, options.pair.json);
  return 0;
}

}  // namespace

void declareReplay(tools::Command& command) {
  command.name = "replay";
  command.help = "Play a request trace through a context and generation pair, and check every byte";
  command.footer =
      "Examples:\n"
      "  kvferry replay --servers\n"
      "  kvferry replay AzureLLMInferenceTrace_conv.csv --model llama-3.1-8b --requests 200\n"
      "  kvferry replay conversation_trace.jsonl --memory cuda --context tp=2 --generation tp=4 --speed 10\n"
      "  kvferry replay conversation_trace.jsonl --nodes 4 --requests 500\n"
      "  kvferry replay requests.csv --columns tokens=prompt_len,time=arrival --time-unit ms --pace";

  auto& options = command.keep<ReplayOptions>();
  options.pair.model.model = "llama-3.1-8b";
  command.option("trace", options.trace,
                 "CSV or JSON lines (Azure, Mooncake, Bailian, BurstGPT...), or - for standard input",
                 tools::textSyntax("FILE"));
  command.option("--requests", options.requests, "Plays only this many",
                 tools::numberSyntax<std::size_t>(1, kMostRequests));
  command.option("--columns", options.columns, "A trace's own columns: tokens=NAME,time=NAME,hashes=NAME",
                 tools::Syntax<TraceColumns>{.placeholder = "LIST", .parse = TraceColumns::parse});
  command.option("--time-unit", options.timeUnit, "Of a trace's times: s, ms, us or ns. By default its shape's",
                 tools::Syntax<Duration>{.placeholder = "UNIT", .parse = parseTimeUnit});
  options.pair.declare(command);
  command.flag("--stream", options.pair.stream, "Offers each request first, then writes it a layer at a time");
  command.option("--cache-size", options.cacheBytes, "Each rank's pool. By default from the trace and the free memory",
                 tools::sizeSyntax());
  command.option("--in-flight", options.inFlight, "The most requests that a rank holds at once",
                 tools::numberSyntax(1U, 16384U));
  command.flag("--pace", options.pace, "Keeps the trace's times, instead of running as fast as it can");
  command.option("--speed", options.speed, "Keeps the trace's times, this many times faster");
  command.flag("--prefix-reuse", options.prefixReuse, "Reuses prefixes by the trace's hash_ids, unless =false");
  command.option("--hash-tokens", options.hashTokens,
                 "The tokens that one of hash_ids stands for. By default 512, or Bailian's 16",
                 tools::numberSyntax<Tokens>(1, detail::kMaxTokens));
  command.flag("--servers", options.servers, "Starts a real 'kvferry serve' for each rank, and drives those");
  command.option("--context-server", options.contextServers, "Drives a running context server. Give one for each rank",
                 tools::textSyntax("URL"));
  command.option("--generation-server", options.generationServers,
                 "Drives a running generation server. Give one for each rank", tools::textSyntax("URL"));
  command.flag("--attach", options.attach, "Maps the servers' pools where it can. With =false it uses PUT and GET");
  command.option("--nodes", options.nodes, "Deals the requests to this many nodes, which reuse each other's prefixes",
                 tools::numberSyntax(1U, 64U));
  command.option("--directory", options.directory,
                 "A Redis or Valkey server for those nodes. Without one, each asks all others",
                 tools::textSyntax("URL"));
  command.option("--kill-after", options.killAfter, "Kills the last of those nodes after this many requests",
                 tools::numberSyntax<std::size_t>(1));
  command.run = [&command, &options] { return runReplay(command, options); };
}

}  // namespace kvferry::benchmarks
