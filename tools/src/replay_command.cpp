#include <limits>

#include "commands.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/plan.hpp"
#include "replay/replay.hpp"

namespace kvferry::tools {
namespace {

constexpr std::size_t kBuiltInRequests = 48;
constexpr std::size_t kMostRequests = 100'000'000;

Workload loadWorkload(ReplayOptions const& options) {
  auto workload = options.trace.empty() ? Workload::builtIn(options.requests.value_or(kBuiltInRequests))
                                        : readTrace(options.trace, {.limit = options.requests.value_or(kMostRequests),
                                                                    .runTokens = options.hashTokens,
                                                                    .needsTimes = options.paced()});
  if (!options.prefixReuse) {
    for (auto& request : workload.requests) request.runs.clear();
  }
  return workload;
}

ReplayResult replayOn(Job& job, ReplayOptions const& options, CacheSpec const& wanted, Workload const& workload) {
  Member const member(job, options.pair, options.pair.context(), options.pair.generation());
  auto const [spec, cacheOptions] = planCache(member, wanted, options, workload);
  auto const cache = makeLocalCache(member, spec, cacheOptions, workload);

  ReplayResult result{.setting = Setting::gather(member, spec),
                      .workload = options.trace.empty() ? "built-in" : options.trace,
                      .tokens = workload.totalTokens()};
  runWorkload(member, options, workload, spec.layers, *cache, result);
  result.staging = Staging::gather(member, cache->staging());
  if (!options.pair.traceFile.empty()) writeTrace(member, cache->takeTrace(), options.pair.traceFile);
  return result;
}

int runReplay(ReplayOptions const& options) {
  CacheSpec spec;
  Workload workload;
  Job::prepare([&] {
    if (options.speed && *options.speed <= 0) detail::fail(ErrorCode::InvalidArgument, "--speed must be above 0");
    spec = options.pair.model.spec();
    options.pair.validate(spec);
    if (Job::leads()) workload = loadWorkload(options);
  });

  std::optional<ReplayResult> result;
  Job::run(options.pair.job(), [&](Job& job) {
    workload.broadcast(job);
    auto played = replayOn(job, options, spec, workload);
    if (job.rank() == 0) result = std::move(played);
  });
  if (result) printReplay(*result, options.pair.json);
  return 0;
}

}  // namespace

void declareReplay(Command& command) {
  command.name = "replay";
  command.help = "Plays a request trace through a context and generation pair, and checks every byte";
  command.footer =
      "Examples:\n"
      "  kvferry replay\n"
      "  kvferry replay AzureLLMInferenceTrace_conv.csv --model llama-3.1-8b --requests 200\n"
      "  kvferry replay conversation_trace.jsonl --memory cuda --context tp=2 --generation tp=4 --speed 10";

  auto& options = command.keep<ReplayOptions>();
  options.pair.model.model = "llama-3.1-8b";
  command.option("trace", options.trace, "An Azure CSV or a Mooncake JSONL trace, or - for standard input")
      .placeholder = "FILE";
  command.option("--requests", options.requests, "Plays only this many", numberSyntax<std::size_t>(1, kMostRequests));
  options.pair.declare(command);
  command.flag("--stream", options.pair.stream, "Offers each request first, then writes it a layer at a time");
  command.option("--cache-size", options.cacheBytes, "Each rank's pool. By default from the trace and the free memory",
                 sizeSyntax());
  command.option("--in-flight", options.inFlight, "The most requests that a rank holds at once",
                 numberSyntax(1U, 16384U));
  command.flag("--pace", options.pace, "Keeps the trace's times, instead of running as fast as it can");
  command.option("--speed", options.speed, "Keeps the trace's times, this many times faster");
  command.flag("--prefix-reuse", options.prefixReuse, "Reuses prefixes by the trace's hash_ids, unless =false");
  command.option("--hash-tokens", options.hashTokens, "The tokens that one of hash_ids stands for",
                 numberSyntax<Tokens>(1, detail::kMaxTokens));
  command.run = [&options, &command] {
    options.modelGiven = command.given("--model");
    return runReplay(options);
  };
}

}  // namespace kvferry::tools
