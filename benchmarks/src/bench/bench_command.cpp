#include "bench/ceiling.hpp"
#include "bench/transfers.hpp"
#include "kvferry/detail/address.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/plan.hpp"

namespace kvferry::benchmarks {
namespace {

BenchResult measureAll(BenchmarkRank const& self, CacheSpec const& spec, BenchOptions const& options,
                       StandInLink* standIn) {
  Testbed bed(self, spec, options);
  BenchResult result{.setup = RunSetup::gather(self, options.pair.model.model, spec),
                     .tokens = options.tokens,
                     .bytes = bed.request().bytes};
  result.setup.standIn = options.standIn;

  TransferBench transfers(bed, standIn);
  result.transfer = transfers.measure();
  auto const usual = median(result.transfer.timing.samples);
  if (options.pair.stream) result.stream = transfers.measureStream(usual);
  if (options.shortTokens) result.shortRequest = transfers.measureShortRequest(usual);
  if (options.interference) result.interference = transfers.measureInterference(usual);
  for (auto const phase : options.beside) result.beside.push_back(transfers.measureBeside(phase));
  if (!options.pair.traceFile.empty()) writeTrace(self, transfers.node().takeTrace(), options.pair.traceFile);

  // The transceiver's threads must not take CPU time from the ceiling and the baselines.
  auto const host = detail::Address::parse(transfers.node().descriptor().address).host;
  self.world.barrier();
  transfers.node().close();

  if (options.servers) result.servers = measureThroughServers(bed, options);
  result.ceiling = standIn != nullptr ? measureWireCeiling(bed, standIn->wire(), result.transfer.staging.chunkBytes)
                                      : measureCeiling(bed, result.transfer, host);
  if (options.baselines) result.baselines = measureBaselines(bed, result.transfer.route);
  result.wrongBytes = bed.wrongBytes();
  return result;
}

void validateStandIn(tools::Command& command, BenchOptions const& options) {
  auto const require = [](bool holds, std::string_view what) {
    if (!holds) detail::fail(ErrorCode::InvalidArgument, "--stand-in {}", what);
  };
  for (auto const* name : {"--path", "--baselines", "--servers", "--rendezvous", "--listen", "--advertise"}) {
    require(!command.given(name), fmt::format("is a link within one process, so {} does not apply", name));
  }
  require(detail::launcherRank().value_or(detail::LauncherRank{}).size == 1, "runs in one process, with no launcher");
  require(options.pair.launchOptions().size == 2, "takes one rank on each side");
  require(options.pair.context().memory == options.pair.generation().memory, "needs the same memory on both sides");
  require(*options.standIn <= std::chrono::seconds(1), "takes a round trip of up to 1 s");
}

int runBench(tools::Command& command, BenchOptions const& options) {
  CacheSpec spec;
  checkBeforeLaunch([&] {
    spec = options.pair.model.spec();
    options.pair.validate(spec);
    if (options.standIn) validateStandIn(command, options);
    if (!options.beside.empty() && !options.pair.context().memory.isCuda() &&
        !options.pair.generation().memory.isCuda()) {
      detail::fail(ErrorCode::InvalidArgument, "--beside needs a cache on a GPU: give --memory cuda");
    }
  });

  std::optional<BenchResult> result;
  std::optional<StandInLink> standIn;
  auto const runRank = [&](ProcessGroup& world) {
    auto measured = measureAll(BenchmarkRank(world, options.pair, options.pair.context(), options.pair.generation()),
                               spec, options, standIn ? &*standIn : nullptr);
    if (world.rank() == 0) result = std::move(measured);
  };
  if (options.standIn) {
    detail::cuda::require(options.pair.context().memory);
    standIn.emplace(options.pair.context().memory, *options.standIn);
    runOnThreads(2, runRank);
  } else {
    runOnAllRanks(options.pair.launchOptions(), runRank);
  }
  if (!result) return 0;

  options.pair.json ? printBenchJson(*result) : printBenchTable(*result);
  if (result->wrongBytes.empty()) return 0;
  auto const& [name, count] = *result->wrongBytes.begin();
  detail::fail(ErrorCode::Corrupt, "{} bytes were wrong after the transfers of '{}'", count, name);
}

}  // namespace

void declareBench(tools::Command& command) {
  command.name = "bench";
  command.help = "Time one request's transfer between real processes, beside the hardware's ceiling";
  command.footer =
      "Examples:\n"
      "  kvferry bench --model llama-3.1-8b --tokens 8192 --memory cuda --baselines\n"
      "  kvferry bench --context tp=4 --generation tp=2,pp=2 --path tcp --stream --json\n"
      "  kvferry bench --memory cuda --stand-in 100us --data normal --beside prefill,decode\n"
      "  mpirun -n 2 -H a,b -x KVFERRY_SECRET kvferry bench --memory cuda --rendezvous a:7390";

  auto& options = command.keep<BenchOptions>();
  auto const tokens = tools::numberSyntax<Tokens>(1, detail::kMaxTokens);
  options.pair.model.model = "llama-3.1-8b";
  command.option("--tokens", options.tokens, "The length of the request", tokens);
  options.pair.declare(command);
  command.option("--repeat", options.repeat,
                 "Samples after the warm-up. By default 5, or up to 100 for a short request",
                 tools::numberSyntax(1U, 1'000'000U));
  command.flag("--baselines", options.baselines, "Also times one UCX get a fragment, and gather, send, scatter");
  command.flag("--stream", options.pair.stream, "Also streams the layers, and times what is left after the last");
  command.option("--short-tokens", options.shortTokens, "Also times a request of this length during the long one",
                 tokens);
  command.flag("--interference", options.interference,
               "Also times a loop in the receiver meanwhile: decode on a GPU, memcpy on the host");
  command.option("--beside", options.beside, "Also times it beside an engine's matrix products in each GPU process",
                 tools::Syntax<std::vector<EnginePhase>>{"prefill|decode|prefill,decode", parseEnginePhases,
                                                         [](auto const&) { return std::string(); }});
  command.option("--stand-in", options.standIn,
                 "Runs both sides in this process, over a stand-in for a 400 Gb/s link with this round trip");
  command.flag("--servers", options.servers, "Also times the transfer through a pair of real servers");
  command.run = [&command, &options] { return runBench(command, options); };
}

}  // namespace kvferry::benchmarks
