#include <fmt/ranges.h>

#include <map>

#include "cli/table.hpp"
#include "doctor/report.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/identity.hpp"
#include "kvferry/detail/text.hpp"
#include "kvferry/version.hpp"

namespace kvferry::tools {
namespace {

using detail::printable;

/// Labelled paragraphs, with the label on the first line of each.
class LabelledLines {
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

void addGpus(LabelledLines& lines, Inventory const& inventory) {
  lines.label("GPUs");
  if (inventory.gpus.empty()) lines.line("none: {}", inventory.whyNoGpu);
  for (auto const& [memory, info, peers] : inventory.gpus) {
    lines.line("{}: {}, {}, compute {}.{}, {}", memory.toString(), info.name, formatBytes(info.totalBytes),
               info.computeMajor, info.computeMinor, info.pciBusId);
  }
  if (inventory.gpus.empty()) return;
  lines.label("Peer access");
  if (inventory.gpus.size() == 1) return lines.line("there is only one GPU");
  for (auto const& gpu : inventory.gpus) {
    lines.line("{} to {}", gpu.memory.toString(),
               gpu.peers.empty() ? "none" : detail::joinEach(gpu.peers, ", ", &Memory::toString));
  }
}

void addUcx(LabelledLines& lines, Inventory const& inventory) {
  auto const& ucx = inventory.ucx;
  lines.label("UCX");
  if (!inventory.whyNoUcx.empty()) return lines.line("unusable: {}", inventory.whyNoUcx);
  if (inventory.gpus.empty()) {
    // Its CUDA module loads only where there is a driver, so nothing can be said of it.
    lines.line("{}", ucx.version);
  } else {
    lines.line("{}, {} CUDA, {} GPUDirect RDMA", ucx.version, ucx.cuda ? "with" : "without",
               ucx.gpuDirectRdma ? "with" : "without");
  }
  std::map<std::string, std::vector<std::string>> transports;
  for (auto const& device : ucx.devices) {
    auto const slash = device.find('/');
    transports[device.substr(0, slash)].push_back(device.substr(slash + 1));
  }
  lines.label("Transports");
  for (auto const& [name, devices] : transports) lines.line("{}: {}", name, fmt::join(devices, ", "));
}

void addInventory(LabelledLines& lines, Inventory const& inventory) {
  addGpus(lines, inventory);
  addUcx(lines, inventory);
  lines.label("RDMA");
  if (inventory.rdmaPorts.empty()) lines.line("no device");
  for (auto const& port : inventory.rdmaPorts) {
    lines.line("{}: {}, {}, {}", port.name, port.state, port.linkLayer, port.rate);
  }
  auto const& nccl = inventory.nccl;
  lines.label("NCCL");
  if (!nccl.version.empty()) lines.line("{}", nccl.version);
  if (!nccl.whyUnavailable.empty()) lines.line("unusable: {}", nccl.whyUnavailable);

  auto const& limits = inventory.limits;
  auto const size = [](std::optional<Bytes> bytes) { return bytes ? formatBytes(*bytes) : "unlimited"; };
  lines.label("Memory");
  lines.line("available {}, cgroup {}, locked {}, /dev/shm {}", formatBytes(limits.availableBytes),
             size(limits.cgroupBytes), size(limits.lockedBytes), size(limits.sharedMemoryBytes));
  lines.label("Limits");
  lines.line("cores {}, open files {}", limits.cores, limits.openFiles ? withCommas(*limits.openFiles) : "unlimited");
  lines.label("Variables");
  for (auto const& variable : inventory.variables) lines.line("{}", variable);
}

std::string describe(Trial const& trial) {
  if (trial.error) return fmt::format("FAILED ({}): {}", toString(trial.error->code()), trial.error->what());
  return fmt::format(
      "{} over {}{}, into {}{}", toString(trial.route.path), toString(trial.route.link),
      trial.route.encrypted ? ", encrypted" : "", trial.memory.toString(),
      trial.rate ? fmt::format(", test chunks at {}/s", formatBytes(static_cast<Bytes>(*trial.rate))) : "");
}

void addAnswer(LabelledLines& lines, std::string label, PeerCheck const& check) {
  lines.label(std::move(label));
  lines.line("{}", printable(check.address));
  if (auto const& peer = check.description) {
    auto const& spec = peer->spec;
    lines.line("{}{}", spec.model.empty() ? fmt::format("a model of {} layers", spec.layers) : printable(spec.model),
               spec.revision.empty() ? "" : ", revision " + printable(spec.revision));
    lines.line("rank {} of {}, with its cache on {}", peer->descriptor.rank, peer->descriptor.topology.toString(),
               peer->gpu ? "a GPU" : "the host");
    lines.label("Identity");
    if (!detail::identifiesWeights(spec)) lines.line("nothing identifies the weights");
    for (auto const& [name, value] : spec.identity) lines.line("{}: {}", name, value);
  }
}

void addPeer(LabelledLines& lines, PeerCheck const& check, bool isOfPair) {
  addAnswer(lines, isOfPair ? "Context" : "Peer", check);
  lines.label("Tickets");
  if (!check.advertisingProblem.empty()) lines.line("FAILED: {}", check.advertisingProblem);
  lines.label(isOfPair ? "Path to here" : "Path");
  lines.line("{}", describe(check.trial));
  lines.label("Why not faster");
  if (!check.trial.route.reason.empty()) lines.line("{}", check.trial.route.reason);
}

void addPair(LabelledLines& lines, PairCheck const& pair) {
  lines.gap();
  addAnswer(lines, "Generation", pair.generation);
  lines.gap();
  lines.label("Pair");
  if (pair.problem != PairCheck::Problem::None) return lines.line("FAILED: {}", pair.cause);
  lines.line("the two agree on the secret, the cache and a path");
}

void addLocalPairs(LabelledLines& lines, std::vector<Trial> const& trials) {
  lines.label("Local pair");
  for (auto const& trial : trials) {
    lines.line("--path {}: {}{}", toString(trial.asked), describe(trial), trial.error ? "" : ", bytes verified");
  }
  lines.label("Why not faster");
  for (auto const& trial : trials) {
    if (trial.asked == Path::Auto && !trial.route.reason.empty()) lines.line("{}", trial.route.reason);
  }
}

}  // namespace

std::string toText(Diagnosis const& diagnosis) {
  LabelledLines lines;
  lines.label("kvferry");
  lines.line("{}", version());
  addInventory(lines, diagnosis.inventory);
  lines.gap();
  if (diagnosis.peer) {
    addPeer(lines, *diagnosis.peer, diagnosis.pair.has_value());
    if (diagnosis.pair) addPair(lines, *diagnosis.pair);
  } else {
    addLocalPairs(lines, diagnosis.localPairs);
  }
  lines.gap();
  lines.label("What to change");
  auto const advice = adviseOn(diagnosis);
  if (advice.empty()) lines.line("{}", diagnosis.healthy() ? "Nothing." : "See the failure above.");
  for (auto const& [finding, change] : advice) {
    lines.line("- {}", finding);
    lines.line("  {}", change);
  }
  return lines.toString();
}

}  // namespace kvferry::tools
