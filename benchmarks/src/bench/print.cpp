#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "bench/bench.hpp"
#include "cli/table.hpp"

namespace kvferry::benchmarks {
namespace {

using Json = nlohmann::ordered_json;

double rateOf(BenchResult const& result, Timing const& timing) {
  return gbPerSecond(result.bytes, median(timing.samples));
}

double ratio(Duration a, Duration b) {
  return b > Duration::zero() ? static_cast<double>(a.count()) / static_cast<double>(b.count()) : 0;
}

Json microsecondsOf(std::vector<Duration> const& samples) {
  auto list = Json::array();
  for (auto const sample : samples) list.push_back(inMicroseconds(sample));
  return list;
}

void describeBaselines(Json& json, BenchResult const& result) {
  for (auto const* key : {"baselines", "baseline_notes", "baseline_samples_us"}) json[key] = Json::object();
  for (auto const& [name, timing] : result.baselines) {
    json["baseline_notes"][name] = timing.note;
    if (timing.samples.empty()) continue;
    json["baselines"][name] = rateOf(result, timing);
    json["baseline_samples_us"][name] = microsecondsOf(timing.samples);
  }
}

Json describeBeside(BenchResult const& result, BesideResult const& beside) {
  auto const busy = median(beside.timing.samples);
  Json json{{"idle_gb_per_s", rateOf(result, result.transfer.timing)},
            {"gb_per_s", rateOf(result, beside.timing)},
            {"share_of_idle", ratio(median(result.transfer.timing.samples), busy)},
            {"engine_slowdown", beside.slowdown},
            {"wire_bytes", beside.wireBytes},
            {"product_alone_us", inMicroseconds(beside.productAlone)}};
  if (!beside.ceiling.samples.empty()) {
    json["ceiling_gb_per_s"] = rateOf(result, beside.ceiling);
    json["share_of_ceiling"] = ratio(median(beside.ceiling.samples), busy);
  }
  json["samples_us"] = microsecondsOf(beside.timing.samples);
  json["engine_slowdown_samples"] = beside.slowdowns;
  return json;
}

void describeScenarios(Json& json, BenchResult const& result) {
  auto const usual = median(result.transfer.timing.samples);
  if (auto const& stream = result.stream) {
    json["stream"] = {{"tail_share", ratio(median(stream->tails), usual)},
                      {"tail_us", inMicroseconds(median(stream->tails))},
                      {"layer_us", inMicroseconds(stream->layerTime)},
                      {"samples_us", microsecondsOf(stream->tails)}};
  }
  if (auto const& brief = result.shortRequest) {
    json["short_request"] = {{"bytes", brief->bytes},
                             {"alone_us", inMicroseconds(brief->alone)},
                             {"during_us", inMicroseconds(brief->during)},
                             {"long_us", inMicroseconds(brief->longOne)},
                             {"overtook", brief->overtook}};
  }
  for (auto const& beside : result.beside) json["beside"][toString(beside.phase)] = describeBeside(result, beside);
  if (auto const& load = result.interference) {
    json["interference"] = {{"slowdown", ratio(load->stepDuring, load->stepAlone) - 1},
                            {"step_alone_us", inMicroseconds(load->stepAlone)},
                            {"step_during_us", inMicroseconds(load->stepDuring)},
                            {"gb_per_s", gbPerSecond(result.bytes, load->transfer)}};
  }
  if (auto const& servers = result.servers) {
    json["servers"] = {{"gb_per_s", rateOf(result, servers->timing)},
                       {"share_of_library", ratio(usual, median(servers->timing.samples))},
                       {"path", toString(servers->route.path)},
                       {"link", toString(servers->route.link)},
                       {"samples_us", microsecondsOf(servers->timing.samples)}};
  }
}

void printRates(BenchResult const& result) {
  auto const usual = median(result.transfer.timing.samples);
  tools::Table table("lrrrl");
  table.add({"", "GB/s", "Median", "kvferry is", ""});
  auto const addRow = [&](std::string const& name, Timing const& timing) {
    if (timing.samples.empty()) return table.add({name, "-", "-", "-", timing.note});
    auto const time = median(timing.samples);
    table.add({name, fmt::format("{:.2f}", rateOf(result, timing)), formatDuration(time),
               &timing == &result.transfer.timing ? "" : fmt::format("{:.2f}x", ratio(time, usual)), timing.note});
  };
  addRow("kvferry", result.transfer.timing);
  addRow("ceiling", result.ceiling);
  for (auto const& [name, timing] : result.baselines) addRow(name, timing);
  if (result.servers) addRow("servers", result.servers->timing);
  table.print();
}

void printBeside(BenchResult const& result) {
  bool const hasCeiling = result.setup.standIn.has_value();
  auto const rate = [&](Timing const& timing) { return fmt::format("{:.2f}", rateOf(result, timing)); };
  tools::Table table("lrrrrrr");
  std::vector<std::string> row{"Beside", "Idle GB/s", "Busy GB/s", "Of idle", "Engine loses"};
  if (hasCeiling) row.insert(row.end(), {"Busy ceiling", "kvferry is"});
  table.add(row);
  for (auto const& beside : result.beside) {
    auto const share = [&](Timing const& of) {
      return fmt::format("{:.2f}x", ratio(median(of.samples), median(beside.timing.samples)));
    };
    row = {std::string(toString(beside.phase)), rate(result.transfer.timing), rate(beside.timing),
           share(result.transfer.timing), fmt::format("{:.1f}%", 100 * beside.slowdown)};
    if (hasCeiling) row.insert(row.end(), {rate(beside.ceiling), share(beside.ceiling)});
    table.add(row);
  }
  table.add({});
  table.print();
}

void addScenarios(tools::Table& table, BenchResult const& result) {
  if (auto const& stream = result.stream) {
    auto const tail = median(stream->tails);
    table.add({"Streaming", fmt::format("{} after the last layer, {:.1f}% of a plain transfer; a layer every {}",
                                        formatDuration(tail), 100 * ratio(tail, median(result.transfer.timing.samples)),
                                        formatDuration(stream->layerTime))});
  }
  if (auto const& brief = result.shortRequest) {
    table.add({"Short request", fmt::format("{} in {} alone, and in {} during a long one of {}",
                                            formatBytes(brief->bytes), formatDuration(brief->alone),
                                            formatDuration(brief->during), formatDuration(brief->longOne))});
  }
  if (auto const& load = result.interference) {
    table.add({"Interference", fmt::format("{} takes {:+.1f}% during a transfer at {:.2f} GB/s",
                                           result.setup.generation.memory.isCuda() ? "decode" : "a memory-bound loop",
                                           100 * (ratio(load->stepDuring, load->stepAlone) - 1),
                                           gbPerSecond(result.bytes, load->transfer))});
  }
}

}  // namespace

void printBenchJson(BenchResult const& result) {
  auto const& transfer = result.transfer;
  Json json{{"verified", result.wrongBytes.empty()},
            {"bytes", result.bytes},
            {"wire_bytes", transfer.wireBytes},
            {"tokens", result.tokens},
            {"gb_per_s", rateOf(result, transfer.timing)},
            {"ceiling_gb_per_s", rateOf(result, result.ceiling)},
            {"ceiling", result.ceiling.note},
            {"latency_us", inMicroseconds(median(transfer.timing.samples))},
            {"offer_call_us", inMicroseconds(transfer.offerCall)},
            {"fetch_call_us", inMicroseconds(transfer.fetchCall)},
            {"staging_allocations_after_warm_up", transfer.lateAllocations}};
  describeRun(json, result.setup, transfer.route, transfer.staging);
  describeBaselines(json, result);
  describeScenarios(json, result);
  json["samples_us"] = microsecondsOf(transfer.timing.samples);
  json["ceiling_samples_us"] = microsecondsOf(result.ceiling.samples);
  if (!result.wrongBytes.empty()) json["wrong_bytes"] = result.wrongBytes;
  printJson(json);
}

void printBenchTable(BenchResult const& result) {
  auto const& transfer = result.transfer;
  auto table = setupTable(result.setup, transfer.route, transfer.staging);
  table.add({"Request", fmt::format("{} tokens, {}; {}", tools::withCommas(result.tokens), formatBytes(result.bytes),
                                    describeWireBytes(result.bytes, transfer.wireBytes))});
  table.add({"Calls", fmt::format("offer {}, fetch {}", formatDuration(transfer.offerCall),
                                  formatDuration(transfer.fetchCall))});
  addScenarios(table, result);
  table.add({"Verified", result.wrongBytes.empty() ? "every byte" : "NO"});
  table.add({});
  table.print();
  if (!result.beside.empty()) printBeside(result);
  printRates(result);
}

}  // namespace kvferry::benchmarks
