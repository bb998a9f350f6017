#include "bench/baselines.hpp"
#include "bench/ceiling.hpp"
#include "bench/through_servers.hpp"
#include "bench/transfers.hpp"
#include "commands.hpp"
#include "harness/trace_file.hpp"
#include "kvferry/detail/address.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/plan.hpp"

namespace kvferry::tools {
namespace {

BenchResult measureAll(Member const& member, CacheSpec const& spec, BenchOptions const& options) {
  Testbed bed(member, spec, options);
  BenchResult result{.setting = Setting::gather(member, options.pair.model.model, spec),
                     .tokens = options.tokens,
                     .bytes = bed.request().bytes};

  Transfers transfers(bed);
  result.transfer = transfers.measure();
  auto const usual = median(result.transfer.timing.samples);
  if (options.pair.stream) result.stream = transfers.measureStream(usual);
  if (options.shortTokens) result.shortRequest = transfers.measureShortRequest(usual);
  if (options.interference) result.interference = transfers.measureInterference(usual);
  if (!options.pair.traceFile.empty()) writeTrace(member, transfers.node().takeTrace(), options.pair.traceFile);

  // Nothing of kvferry's may compete with what it is compared to.
  auto const host = detail::Address::parse(transfers.node().descriptor().address).host;
  member.job.barrier();
  transfers.node().close();

  if (options.servers) result.servers = measureThroughServers(bed, options);
  result.ceiling = measureCeiling(bed, result.transfer, host);
  if (options.baselines) result.baselines = measureBaselines(bed, result.transfer.route);
  result.wrongBytes = bed.wrongBytes();
  return result;
}

int runBench(BenchOptions const& options) {
  CacheSpec spec;
  Job::prepare([&] {
    spec = options.pair.model.spec();
    options.pair.validate(spec);
  });

  std::optional<BenchResult> result;
  Job::run(options.pair.job(), [&](Job& job) {
    auto measured =
        measureAll(Member(job, options.pair, options.pair.context(), options.pair.generation()), spec, options);
    if (job.rank() == 0) result = std::move(measured);
  });
  if (!result) return 0;

  options.pair.json ? printBenchJson(*result) : printBenchTable(*result);
  if (result->wrongBytes.empty()) return 0;
  auto const& [name, count] = *result->wrongBytes.begin();
  detail::fail(ErrorCode::Corrupt, "{} bytes were wrong after the transfers of '{}'", count, name);
}

}  // namespace

void declareBench(Command& command) {
  command.name = "bench";
  command.help = "Time one request's transfer between real processes, beside the hardware's ceiling";
  command.footer =
      "Examples:\n"
      "  kvferry bench --model llama-3.1-8b --tokens 8192 --memory cuda --baselines\n"
      "  kvferry bench --context tp=4 --generation tp=2,pp=2 --path ucx-tcp --stream --json\n"
      "  mpirun -n 2 -H a,b -x KVFERRY_SECRET kvferry bench --memory cuda --rendezvous a:7390";

  auto& options = command.keep<BenchOptions>();
  auto const tokens = numberSyntax<Tokens>(1, detail::kMaxTokens);
  options.pair.model.model = "llama-3.1-8b";
  command.option("--tokens", options.tokens, "The length of the request", tokens);
  options.pair.declare(command);
  command.option("--repeat", options.repeat,
                 "Samples after the warm-up. By default 5, or up to 100 for a short request",
                 numberSyntax(1U, 1'000'000U));
  command.flag("--baselines", options.baselines, "Also times one UCX get a fragment, and gather, send, scatter");
  command.flag("--stream", options.pair.stream, "Also streams the layers, and times what is left after the last");
  command.option("--short-tokens", options.shortTokens, "Also times a request of this length during the long one",
                 tokens);
  command.flag("--interference", options.interference, "Also times a memory-bound loop in the receiver meanwhile");
  command.flag("--servers", options.servers, "Also times the transfer through a pair of real servers");
  command.run = [&options] { return runBench(options); };
}

}  // namespace kvferry::tools
