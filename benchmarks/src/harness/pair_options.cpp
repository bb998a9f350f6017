#include "harness/pair_options.hpp"

#include <fstream>

#include "commands.hpp"
#include "harness/cache_values.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::benchmarks {
namespace {

using detail::fail;
using detail::MemoryOrder;

tools::Syntax<std::uint32_t> blockSizeSyntax() { return tools::numberSyntax<std::uint32_t>(1, 1U << 20U); }

tools::Syntax<MemoryOrder> orderSyntax() { return tools::nameSyntax("NAME", detail::parseMemoryOrder); }

/// Kept as text, since "cuda" and "cuda:0" differ here.
tools::Syntax<std::string> memorySyntax() {
  auto const parse = [](std::string_view text) {
    Memory const memory(text);
    return memory.isCuda() && text.find(':') == std::string_view::npos ? "cuda" : memory.toString();
  };
  return {"host|cuda|cuda:N", parse, std::identity{}};
}

}  // namespace

std::string SideConfig::toString() const {
  return fmt::format("{}, {}, {} tokens a block, {}", topology.toString(), anyGpu ? "cuda" : memory.toString(),
                     blockSize, detail::toString(order));
}

void PairOptions::declare(tools::Command& command) {
  model.declare(command);
  command.option("--memory", memory_, "Where the caches lie. With 'cuda' the ranks spread over the GPUs",
                 memorySyntax());
  command.option("--block-size", blockSize_, "Tokens in a block", blockSizeSyntax());
  command.option("--layout", order_, fmt::format("The memory order: {}", fmt::join(detail::kMemoryOrders, ", ")),
                 orderSyntax());
  command.option("--data", data, "What the caches hold. A FILE is a real cache from benchmarks/dump_cache.py",
                 tools::textSyntax("random|normal|FILE"));
  declareSide(command, "context", context_);
  declareSide(command, "generation", generation_);
  declareTransceiver(command);
  command.option("--rendezvous", rendezvous,
                 "Where rank 0 waits for the others, if a launcher puts them on several hosts",
                 tools::textSyntax("HOST:PORT"));
  command.option("--trace-out", traceFile, "Writes each lane's pack, wire and unpack as a Chrome or Perfetto trace",
                 tools::textSyntax("FILE"));
  command.flag("--json", json, "Prints one JSON object");
}

void PairOptions::declareSide(tools::Command& command, std::string const& name, SideFlags& flags) {
  auto const forSide = [&](std::string_view option) { return fmt::format("--{} for the {} side only", option, name); };
  command.option("--" + name, flags.topology, fmt::format("The {} side's parallelism", name));
  command.option("--" + name + "-memory", flags.memory, forSide("memory"), memorySyntax());
  command.option("--" + name + "-block-size", flags.blockSize, forSide("block-size"), blockSizeSyntax());
  command.option("--" + name + "-layout", flags.order, forSide("layout"), orderSyntax());
}

void PairOptions::declareTransceiver(tools::Command& command) {
  auto& options = transceiver;
  tools::declarePathOptions(command, options);
  command.option("--lanes", options.lanes, "Threads that copy and send, in each rank", tools::numberSyntax(1U));
  command.option("--listen", options.listen,
                 "Where the ranks listen. By default loopback, or the route to --rendezvous",
                 tools::textSyntax("HOST[:PORT]"));
  command.option("--advertise", options.advertise, "The name that peers dial, if not that of --listen",
                 tools::textSyntax("HOST"));
  command.flag("--insecure", options.insecure,
               "Allows listening, and plain HTTP to servers, beyond loopback without KVFERRY_SECRET");
}

SideConfig PairOptions::sideFrom(SideFlags const& flags) const {
  auto const memory = flags.memory.value_or(memory_);
  return {.topology = flags.topology,
          .blockSize = flags.blockSize.value_or(blockSize_),
          .order = flags.order.value_or(order_),
          .memory = Memory(memory),
          .anyGpu = memory == "cuda"};
}

LaunchOptions PairOptions::launchOptions() const {
  return {.size = context_.topology.ranks() + generation_.topology.ranks(),
          .rendezvous = rendezvous,
          .insecure = transceiver.insecure};
}

void PairOptions::validate(CacheSpec const& spec) const {
  for (auto const& [name, side] : {std::pair{"--context", context()}, std::pair{"--generation", generation()}}) {
    detail::prefixErrors(name, [&] { Shard::of(spec, side.topology, 0); });
    if (transceiver.path == Path::Nccl && !side.memory.isCuda()) {
      fail(ErrorCode::InvalidArgument, "--path nccl needs a GPU on both sides: give --memory cuda");
    }
    stagingLimit(spec, side.memory, transceiver);
  }
  if (context_.topology.cp != 1) {
    fail(ErrorCode::InvalidArgument, "--context has {}, but CP is for the generation side only",
         context_.topology.toString());
  }
  CacheValues::load(data);
  // Checked now, so that a long run does not end in vain.
  if (!traceFile.empty() && willBeRankZero() && !std::ofstream(traceFile, std::ios::app)) {
    detail::failSystem(fmt::format("--trace-out: cannot write '{}'", detail::printable(traceFile)));
  }
}

}  // namespace kvferry::benchmarks
