#include <fmt/ranges.h>

#include <map>

#include "cli/table.hpp"
#include "doctor/report.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/identity.hpp"
#include "kvferry/version.hpp"

namespace kvferry::tools {
namespace {

using detail::printable;

/// Labelled paragraphs, with the label on the first line of each.
class Sheet {
 public:
  void label(std::string text) { label_ = std::move(text); }

  template <class... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) {
    table_.add({std::exchange(label_, {}), fmt::format(format, std::forward<Args>(args)...)});
  }

  void gap() { table_.add({}); }
  std::string toString() const { return table_.toString(); }

 private:
  Table table_;
  std::string label_;
};

void addGpus(Sheet& sheet, Inventory const& inventory) {
  sheet.label("GPUs");
  if (inventory.gpus.empty()) sheet.line("none: {}", inventory.whyNoGpu);
  for (auto const& [memory, info, peers] : inventory.gpus) {
    sheet.line("{}: {}, {}, compute {}.{}, {}", memory.toString(), info.name, formatBytes(info.totalBytes),
               info.computeMajor, info.computeMinor, info.pciBusId);
  }
  if (inventory.gpus.empty()) return;
  sheet.label("Peer access");
  if (inventory.gpus.size() == 1) return sheet.line("there is only one GPU");
  for (auto const& gpu : inventory.gpus) {
    std::vector<std::string> names;
    for (auto const peer : gpu.peers) names.push_back(peer.toString());
    if (names.empty()) names.emplace_back("none");
    sheet.line("{} to {}", gpu.memory.toString(), fmt::join(names, ", "));
  }
}

void addUcx(Sheet& sheet, Inventory const& inventory) {
  auto const& ucx = inventory.ucx;
  sheet.label("UCX");
  if (!inventory.whyNoUcx.empty()) return sheet.line("unusable: {}", inventory.whyNoUcx);
  if (inventory.gpus.empty()) {
    // Its CUDA module loads only where there is a driver, so nothing can be said of it.
    sheet.line("{}", ucx.version);
  } else {
    sheet.line("{}, {} CUDA, {} GPUDirect RDMA", ucx.version, ucx.cuda ? "with" : "without",
               ucx.gpuDirectRdma ? "with" : "without");
  }
  std::map<std::string, std::vector<std::string>> transports;
  for (auto const& device : ucx.devices) {
    auto const slash = device.find('/');
    transports[device.substr(0, slash)].push_back(device.substr(slash + 1));
  }
  sheet.label("Transports");
  for (auto const& [name, devices] : transports) sheet.line("{}: {}", name, fmt::join(devices, ", "));
}

void addInventory(Sheet& sheet, Inventory const& inventory) {
  addGpus(sheet, inventory);
  addUcx(sheet, inventory);
  sheet.label("RDMA");
  if (inventory.rdmaPorts.empty()) sheet.line("no device");
  for (auto const& port : inventory.rdmaPorts) {
    sheet.line("{}: {}, {}, {}", port.name, port.state, port.linkLayer, port.rate);
  }
  auto const& nccl = inventory.nccl;
  sheet.label("NCCL");
  if (!nccl.version.empty()) sheet.line("{}", nccl.version);
  if (!nccl.whyUnavailable.empty()) sheet.line("unusable: {}", nccl.whyUnavailable);

  auto const& limits = inventory.limits;
  auto const size = [](std::optional<Bytes> bytes) { return bytes ? formatBytes(*bytes) : "unlimited"; };
  sheet.label("Memory");
  sheet.line("available {}, cgroup {}, locked {}, /dev/shm {}", formatBytes(limits.availableBytes),
             size(limits.cgroupBytes), size(limits.lockedBytes), size(limits.sharedMemoryBytes));
  sheet.label("Limits");
  sheet.line("cores {}, open files {}", limits.cores, limits.openFiles ? withCommas(*limits.openFiles) : "unlimited");
  sheet.label("Variables");
  for (auto const& variable : inventory.variables) sheet.line("{}", variable);
}

std::string describe(Trial const& trial) {
  if (trial.error) return fmt::format("FAILED ({}): {}", toString(trial.error->code()), trial.error->what());
  return fmt::format("{} over {}, into {}", toString(trial.route.path), toString(trial.route.link),
                     trial.memory.toString());
}

void addAnswer(Sheet& sheet, std::string label, PeerCheck const& check) {
  sheet.label(std::move(label));
  sheet.line("{}", printable(check.address));
  if (auto const& peer = check.description) {
    auto const& spec = peer->spec;
    sheet.line("{}{}", spec.model.empty() ? fmt::format("a model of {} layers", spec.layers) : printable(spec.model),
               spec.revision.empty() ? "" : ", revision " + printable(spec.revision));
    sheet.line("rank {} of {}, with its cache on {}", peer->descriptor.rank, peer->descriptor.topology.toString(),
               peer->gpu ? "a GPU" : "the host");
    sheet.label("Identity");
    if (!detail::identifiesWeights(spec)) sheet.line("nothing identifies the weights");
    for (auto const& [name, value] : spec.identity) sheet.line("{}: {}", name, value);
  }
}

void addPeer(Sheet& sheet, PeerCheck const& check, bool isOfPair) {
  addAnswer(sheet, isOfPair ? "Context" : "Peer", check);
  sheet.label("Tickets");
  if (!check.advertisingProblem.empty()) sheet.line("FAILED: {}", check.advertisingProblem);
  sheet.label(isOfPair ? "Path to here" : "Path");
  sheet.line("{}", describe(check.trial));
  sheet.label("Why not faster");
  if (!check.trial.route.reason.empty()) sheet.line("{}", check.trial.route.reason);
}

void addPair(Sheet& sheet, PairCheck const& pair) {
  sheet.gap();
  addAnswer(sheet, "Generation", pair.generation);
  sheet.gap();
  sheet.label("Pair");
  if (pair.problem != PairCheck::Problem::None) return sheet.line("FAILED: {}", pair.cause);
  sheet.line("the two agree on the secret, the cache and a path");
}

void addLocalPairs(Sheet& sheet, std::vector<Trial> const& trials) {
  sheet.label("Local pair");
  for (auto const& trial : trials) {
    sheet.line("--path {}: {}{}", toString(trial.asked), describe(trial), trial.error ? "" : ", bytes verified");
  }
  sheet.label("Why not faster");
  for (auto const& trial : trials) {
    if (trial.asked == Path::Auto && !trial.route.reason.empty()) sheet.line("{}", trial.route.reason);
  }
}

}  // namespace

std::string toText(Diagnosis const& diagnosis) {
  Sheet sheet;
  sheet.label("kvferry");
  sheet.line("{}", version());
  addInventory(sheet, diagnosis.inventory);
  sheet.gap();
  if (diagnosis.peer) {
    addPeer(sheet, *diagnosis.peer, diagnosis.pair.has_value());
    if (diagnosis.pair) addPair(sheet, *diagnosis.pair);
  } else {
    addLocalPairs(sheet, diagnosis.localPairs);
  }
  sheet.gap();
  sheet.label("What to change");
  auto const advice = adviseOn(diagnosis);
  if (advice.empty()) sheet.line("{}", diagnosis.healthy() ? "Nothing." : "See the failure above.");
  for (auto const& [finding, change] : advice) {
    sheet.line("- {}", finding);
    sheet.line("  {}", change);
  }
  return sheet.toString();
}

}  // namespace kvferry::tools
