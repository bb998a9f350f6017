#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "doctor/report.hpp"
#include "kvferry/detail/identity.hpp"

namespace kvferry::tools {
namespace {

/// A server takes 4,096 requests and as many peers.
constexpr std::uint64_t kEnoughFiles = 8192;
constexpr Bytes kEnoughLocked = 1_GiB;
constexpr Bytes kEnoughSharedMemory = 256_MiB;

/// The library gives reasons as text, and a peer's come over the wire, so a rule matches part of that text.
struct AdviceRule {
  std::string_view phrase;
  char const* finding;
  char const* change;
};

constexpr auto kRules = std::to_array<AdviceRule>({
    {"another PID namespace", "The peer is on this host, but its process cannot be seen from here.",
     "Mount one folder in both, and name it with --socket-dir at both ends. Or put both in one PID namespace: 'pid:' "
     "in Compose, shareProcessNamespace or hostPID in Kubernetes."},
    {"the socket folder", "The peer is on this host, but the two do not meet in a socket folder.",
     "Mount one writable folder in both, and name it with --socket-dir at both ends."},
    {"another user", "The peer is on this host, but its memory may not be opened from here.",
     "Run both as the same user and group, with the same capabilities."},
    {"was told to use the path", "The peer was started with a --path that rules out the direct one.",
     "If the two share a host, start it with --path auto."},
    {"which this process cannot use", "The peer's cache is on a GPU that is hidden from this process.",
     "Make that GPU visible here too, with CUDA_VISIBLE_DEVICES or the container's devices."},
    {"no peer access", "The two GPUs cannot address each other.", "Put the two ranks on GPUs that have peer access."},
    {"from cudaMalloc", "The peer's GPU memory is of a kind that cannot be exported.",
     "If the two share a host, allocate it with cudaMalloc, or give it shareable handles and both ends a "
     "--socket-dir."},
    {"CUDA IPC cannot map", "The peer's GPU memory cannot be mapped here.",
     "Put both in one IPC namespace with one /dev/shm, and make the peer's GPU visible here."},
    {"TCP was asked for", "One end is restricted to TCP.", "Use --path auto at both ends, unless that is intended."},
    {"shared memory is off", "UCX's shared memory is off.", "Unset UCX_TLS at both ends, or add 'posix' to it."},
    {"no RDMA device", "The data goes over TCP.",
     "Between hosts, give both ends an RDMA device; a container needs /dev/infiniband. Without one, have the peer "
     "--advertise its address on the fastest network."},
    {"no RDMA route", "Both ends have RDMA devices, but they do not reach each other.",
     "Check that both are on one fabric, and for RoCE the GID (UCX_IB_GID_INDEX). Choose ports with --data-interface."},
    {"cannot use RDMA reads", "RDMA is used without reads, which costs a copy.",
     "Unset UCX_TLS at both ends, or add 'rc' to it."},
    {"no CUDA support", "Chunks pass through host memory, because a UCX has no CUDA support.",
     "Build kvferry there against one that has (UCX_ROOT), or use the CUDA image."},
    {"no GPUDirect RDMA", "Chunks pass through host memory, because a NIC cannot read GPU memory.",
     "Load nvidia-peermem there, or use NVIDIA's open kernel modules, which have dma-buf."},
    {"no staged path in common", "The two ends were given paths that do not meet.",
     "Give both the same --path. nccl must be chosen at both ends."},
    {"data channel", "The control channel works, and the data channel does not.",
     "Check that every hop carries packets of the interfaces' MTU. The paths ucx and ucx-tcp also connect on other "
     "ports, in both directions: use auto, or open those ports, fixing them with --data-ports and --data-interface."},
    {"the CPU encrypts", "Chunks are encrypted in host memory, which rules out GPUDirect.",
     "If nobody else can read that network, give both ends --trusted-links rdma."},
    {"cannot encrypt the cache", "The peer is of a release that sends the cache in clear.",
     "Upgrade it. Until then, name its link with --trusted-links."},
    {"UCX failed", "A faster link was tried first, and failed.", "Mend what the reason names, or use --path tcp."},
});

class Adviser {
 public:
  std::vector<Advice> take() { return std::move(advice_); }

  void add(std::string finding, std::string change) {
    if (std::ranges::count(advice_, finding, &Advice::finding) > 0) return;
    advice_.push_back({std::move(finding), std::move(change)});
  }

  void explain(Trial const& trial) {
    std::string const text = trial.error ? trial.error->what() : trial.route.reason;
    for (auto const& rule : kRules) {
      if (text.find(rule.phrase) != std::string::npos) add(rule.finding, rule.change);
    }
  }

  void onPeer(PeerCheck const& check) {
    if (!check.httpAddress.empty()) {
      add(fmt::format("{} is the peer's HTTP API.", check.httpAddress),
          fmt::format("Give its transceiver's address, {}. The findings above are for that.", check.address));
    }
    if (!check.advertisingProblem.empty()) {
      add("Fetches dial the address in the peer's tickets, which does not lead to it from here.",
          "Start the peer with a --listen or --advertise address that this host can dial.");
    } else if (check.trial.error && !check.description) {
      onNoAnswer(check.trial.error->code());
    }
    explain(check.trial);
  }

  void onPair(PairCheck const& pair) {
    using enum PairCheck::Problem;
    if (pair.problem == OneProcess) {
      add("Both addresses lead to one process.", "Give a context rank's address, and then a generation rank's.");
    } else if (pair.problem == Secret) {
      add("The context and generation sides have no secret in common.",
          "Start both with the same KVFERRY_SECRET, and give this command that one.");
    } else if (pair.problem == Cache) {
      add("The two sides' caches differ, so every fetch would fail.",
          "Start both with the same model, revision, overrides and KV type, and for opaque tiles the same block size.");
    } else if (pair.problem == Path) {
      add("The two sides were given paths that do not meet.",
          "Give both the same path. nccl must be chosen at both ends.");
    } else if (pair.generation.trial.error) {
      onNoAnswer(pair.generation.trial.error->code());
    }
    if (pair.onlyDirect) {
      add("The two sides have only the direct path in common, which needs one host and user, and one PID namespace or "
          "socket folder.",
          "Unless they have that, give both the path auto.");
    }
  }

  void onWeights(Diagnosis const& diagnosis) {
    auto const& context = diagnosis.peer->description;
    auto const& generation = diagnosis.pair ? diagnosis.pair->generation.description : context;
    if (!context || !generation || detail::comparesWeights(context->spec, generation->spec)) return;
    add(diagnosis.pair ? "Nothing identifies the weights on both sides, so two fine-tunes would exchange caches."
                       : "Nothing identifies the peer's weights, so it would exchange caches with another fine-tune.",
        "Give both sides the model's folder, with its safetensors files, or name the weights with a revision.");
  }

  void onGpus(Inventory const& inventory) {
    auto const& gpus = inventory.gpus;
    if (std::ranges::any_of(gpus, [&](Gpu const& gpu) { return gpu.peers.size() + 1 < gpus.size(); })) {
      add("Some GPUs here have no peer access to each other, so ranks on them get a staged path.",
          "Pair ranks on GPUs that have it. PCIe ACS or an IOMMU can turn it off.");
    }
    if (gpus.empty() || !inventory.whyNoUcx.empty()) return;
    if (!inventory.ucx.cuda) {
      add("This UCX has no CUDA support, so staged GPU caches pass through pinned host memory.",
          "For GPUDirect RDMA, build kvferry against a UCX with CUDA (UCX_ROOT), or use the CUDA image.");
    } else if (ucxHasRdma(inventory) && !inventory.ucx.gpuDirectRdma) {
      add("The RDMA devices cannot read GPU memory.",
          "Load nvidia-peermem, or use NVIDIA's open kernel modules, which have dma-buf.");
    }
  }

  void onNetwork(Inventory const& inventory) {
    if (!inventory.whyNoUcx.empty()) {
      add("UCX does not start.", "Unset the UCX_* variables, or correct them.");
    } else if (std::ranges::any_of(inventory.rdmaPorts, &RdmaPort::active)) {
      if (ucxHasRdma(inventory)) return;
      add("There is an active RDMA port, and UCX does not use it.",
          "Install ibverbs-providers, give this process /dev/infiniband, and check UCX_TLS and UCX_NET_DEVICES.");
    } else if (!inventory.rdmaPorts.empty()) {
      add("No RDMA port is active.", "Check the cable and the switch, and for InfiniBand the subnet manager.");
    }
  }

  void onLimits(Inventory const& inventory) {
    auto const& limits = inventory.limits;
    if (!inventory.rdmaPorts.empty() && limits.lockedBytes && *limits.lockedBytes < kEnoughLocked) {
      add(fmt::format("Only {} can be locked, and RDMA locks its buffers.", formatBytes(*limits.lockedBytes)),
          "Set 'ulimit -l unlimited', or give a container IPC_LOCK or '--ulimit memlock=-1'.");
    }
    if (limits.openFiles && *limits.openFiles < kEnoughFiles) {
      add(fmt::format("Only {} files can be open, and each request and peer takes some.", *limits.openFiles),
          fmt::format("Raise the hard limit (ulimit -Hn) to at least {}.", kEnoughFiles));
    }
    if (limits.sharedMemoryBytes && *limits.sharedMemoryBytes < kEnoughSharedMemory) {
      add(fmt::format("/dev/shm has only {} free, and UCX and NCCL keep buffers there.",
                      formatBytes(*limits.sharedMemoryBytes)),
          "Give it 1 GiB: shm_size in Compose, or an emptyDir in memory in Kubernetes.");
    }
  }

 private:
  static bool ucxHasRdma(Inventory const& inventory) {
    return std::ranges::any_of(inventory.rdmaPorts, [&](RdmaPort const& port) {
      return std::ranges::any_of(inventory.ucx.devices, [&](auto const& each) { return each.ends_with(port.name); });
    });
  }

  void onNoAnswer(ErrorCode code) {
    if (code == ErrorCode::Unauthenticated) {
      add("The two ends have no secret in common.",
          "Give this command the peer's, with --secret-file or KVFERRY_SECRET, or none if the peer has none.");
    } else if (code == ErrorCode::Protocol) {
      add("What listens there is not a kvferry that this one can talk to.",
          "Give the 'listen' address of the peer's ready line.");
    } else if (code == ErrorCode::Mismatch) {
      add("The two releases have no protocol version in common.", "Upgrade the older one.");
    } else {
      add("The peer does not answer.",
          "Check that it runs, that no firewall is between, and its --listen address, which is loopback by default.");
    }
  }

  std::vector<Advice> advice_;
};

}  // namespace

bool Diagnosis::healthy() const {
  if (pair && pair->problem != PairCheck::Problem::None) return false;
  if (peer) return peer->usable();
  return std::ranges::none_of(localPairs, [](Trial const& trial) { return trial.error.has_value(); });
}

std::vector<Advice> adviseOn(Diagnosis const& diagnosis) {
  Adviser adviser;
  if (diagnosis.pair) adviser.onPair(*diagnosis.pair);
  if (diagnosis.peer) {
    adviser.onPeer(*diagnosis.peer);
    adviser.onWeights(diagnosis);
  }
  for (auto const& trial : diagnosis.localPairs) {
    // The others are slower on purpose.
    if (trial.asked == Path::Auto || trial.error) adviser.explain(trial);
  }
  adviser.onNetwork(diagnosis.inventory);
  adviser.onGpus(diagnosis.inventory);
  adviser.onLimits(diagnosis.inventory);
  return adviser.take();
}

}  // namespace kvferry::tools
