#include "harness/servers.hpp"

#include <nlohmann/json.hpp>

#include "kvferry/detail/fail.hpp"

namespace kvferry::benchmarks {
namespace {

using namespace std::chrono_literals;
using Json = nlohmann::ordered_json;

std::vector<std::string> argumentsFor(BenchmarkRank const& self, tools::ModelOptions const& model,
                                      KvCacheOptions const& cache) {
  auto const& side = self.side();
  auto const& options = self.transceiver;
  if (side.order != detail::MemoryOrder::TokenMajor) {
    detail::fail(ErrorCode::InvalidArgument, "a server's pool is token-major, so --servers cannot take the layout {}",
                 toString(side.order));
  }
  std::vector<std::string> arguments;
  auto const add = [&](std::string_view name, auto const& value) {
    arguments.push_back(fmt::format("--{}={}", name, value));
  };
  add("role", self.isContext ? "context" : "generation");
  add("model", model.model);
  if (model.kvDtype) add("kv-dtype", toString(*model.kvDtype));
  add("memory", self.memory.toString());
  add("cache-tokens", cache.tokens);
  add("request-tokens", cache.requestTokens);
  add("step-tokens", cache.stepTokens);
  add("block-size", side.blockSize);
  add("parallel", side.topology.toString());
  add("rank", self.rank);
  add("listen", options.listen);
  add("path", toString(options.path));
  add("lease", "10min");
  add("timeout", "5min");
  if (!options.advertise.empty()) add("advertise", options.advertise);
  if (!options.dataInterface.empty()) add("data-interface", options.dataInterface);
  if (!options.requireLinks.empty()) add("require-links", tools::linksSyntax().show(options.requireLinks));
  if (!options.trustedLinks.empty()) add("trusted-links", tools::linksSyntax().show(options.trustedLinks));
  if (options.lanes) add("lanes", *options.lanes);
  if (options.chunkBytes) add("chunk-size", *options.chunkBytes);
  if (options.maxSms) add("max-sms", *options.maxSms);
  if (options.traceEvents != 0) add("trace-events", options.traceEvents);
  if (options.compression != Compression::Auto) add("compression", toString(options.compression));
  if (!options.socketDir.empty()) add("socket-dir", options.socketDir);
  if (options.checksum) add("checksum", true);
  if (options.insecure) add("insecure", true);
  return arguments;
}

Stage stageNamed(std::string_view name) {
  for (auto const stage : {Stage::Pack, Stage::Wire, Stage::Unpack}) {
    if (toString(stage) == name) return stage;
  }
  return Stage::Copy;
}

}  // namespace

ServerInfo ServerInfo::ask(Client& client) try {
  auto const status = Json::parse(client.request("GET", "/v1/status"));
  auto const text = [&](char const* key) { return status.at(key).get<std::string>(); };
  auto const& staging = status.at("staging");
  return {.role = text("role"),
          .spec = CacheSpec::fromJson(status.at("spec").dump()),
          .side = {.topology = Topology::parse(text("parallel")),
                   .blockSize = status.at("block_size"),
                   .memory = Memory(text("memory"))},
          .rank = status.at("rank"),
          .staging = {.allocatedBytes = staging.at("allocated_bytes"),
                      .chunkBytes = staging.at("chunk_bytes"),
                      .lanes = staging.at("lanes")}};
} catch (Json::exception const& error) {
  detail::fail(ErrorCode::Protocol, "/v1/status is not that of a kvferry server: {}", detail::printable(error.what()));
}

std::vector<TraceEvent> takeServerTrace(Client& client) {
  // Steady clocks start anew on each host, so the wall clock links the two.
  auto const body = client.request("GET", "/v1/trace");
  auto const arrived = std::chrono::system_clock::now().time_since_epoch();
  auto const now = Clock::now();
  auto const trace = Json::parse(body);
  auto const timeOf = [](Json const& nanoseconds) { return Duration(nanoseconds.get<std::int64_t>()); };
  auto const origin = now - (arrived - timeOf(trace.at("unix_ns"))) - timeOf(trace.at("now_ns"));

  std::vector<TraceEvent> events;
  for (auto const& event : trace.at("events")) {
    events.push_back({.id = event.at("transfer"),
                      .stage = stageNamed(event.at("stage").get<std::string>()),
                      .lane = event.at("lane"),
                      .bytes = event.at("bytes"),
                      .begin = origin + timeOf(event.at("begin_ns")),
                      .end = origin + timeOf(event.at("end_ns"))});
  }
  return events;
}

RankServer::RankServer(BenchmarkRank const& self, tools::ModelOptions const& model, KvCacheOptions const& cache)
    : process_("the server of " + self.name(), argumentsFor(self, model, cache)), url_(process_.awaitUrl(5min)) {}

void RankServer::stop() {
  if (auto const error = process_.stop(60s)) throw Error(*error);
}

}  // namespace kvferry::benchmarks
