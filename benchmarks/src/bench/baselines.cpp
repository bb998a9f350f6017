#include <algorithm>

#include "bench/ceiling.hpp"
#include "bench/fragments.hpp"
#include "bench/ucx_link.hpp"
#include "cli/table.hpp"
#include "kvferry/detail/copy.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::benchmarks {
namespace {

using detail::Allocation;
using detail::Box;

/// A baseline can be a hundred times slower than kvferry, and then a few samples are as good as many.
constexpr Duration kBudget = std::chrono::milliseconds(1500);

/// What this rank sends to one receiver, or receives from one sender.
struct PeerBoxes {
  unsigned peer = 0;
  std::vector<Box> boxes;
  Bytes offset = 0;  ///< In a buffer that holds all the rank's shares.
  Bytes size = 0;
};

class Baselines {
 public:
  Baselines(Testbed& bed, bool tcpOnly) : bed_(bed), scope_(bed.layout().memory), link_(bed.self(), tcpOnly) {
    auto const& layout = bed.layout();
    if (bed.receives()) {
      plan_ = detail::makePlan(layout, bed.request().blocks, 0, bed.self().context.topology, bed.senders());
    }
    bool const stuck = layout.memory.isCuda() && !link_.movesGpuMemory();
    ucxReachesPools_ = bed.world().sum(stuck ? 1 : 0) == 0;
  }

  Timing perFragment() {
    if (!ucxReachesPools_) return {.note = "this UCX has no CUDA support, so it cannot get from or into GPU memory"};
    auto const pool = link_.registerMemory(bed_.pool());
    auto const packedKeys = bed_.world().allGather(bed_.sends() ? link_.packKey(pool) : "");
    auto const fragments = listFragments(bed_, plan_);
    std::map<Rank, ucp_rkey_h> keys;
    std::uint64_t count = 0;
    for (auto const& [sender, list] : fragments) {
      keys[sender] = link_.unpackKey(sender, packedKeys[sender]);
      count += list.size();
    }
    count = bed_.world().sum(count, link_.idle());

    auto const base = reinterpret_cast<std::uintptr_t>(pool.data);
    auto samples = measure("per_fragment", [&] {
      for (auto const& [sender, list] : fragments) {
        auto* const key = keys[sender];
        for (auto const& each : list) link_.get(sender, pool.slice(each.local - base, each.size), each.remote, key);
      }
      link_.drain();
    });
    return {std::move(samples), fmt::format("{} gets of {} on average", tools::withCommas(count),
                                            formatBytes(bed_.request().bytes / std::max<std::uint64_t>(count, 1)))};
  }

  Timing serialStaged() {
    auto const shares = exchangeBoxes();
    if (!bed_.self().context.memory.isCuda() && !bed_.self().generation.memory.isCuda()) {
      return {stageThrough(shares, Memory::host()), "through host buffers"};
    }
    Timing pinned{stageThrough(shares, Memory::host()), "through pinned host buffers"};
    if (!ucxReachesPools_) return pinned;
    Timing onGpu{stageThrough(shares, bed_.layout().memory), "through GPU buffers"};
    return median(onGpu.samples) < median(pinned.samples) ? onGpu : pinned;
  }

  void close() { link_.close(); }

 private:
  std::vector<Duration> measure(std::string const& name, std::function<void()> const& move) {
    auto const once = [&] {
      bed_.renew(bed_.request());
      auto const time = bed_.timeTogether(move, link_.idle());
      bed_.check(bed_.request(), name);
      return time;
    };
    return bed_.sample(once, kBudget);
  }

  std::vector<PeerBoxes> exchangeBoxes() {
    struct Need {
      Rank sender;
      Box box;
    };
    std::vector<Need> mine;
    for (auto const& source : plan_.sources) {
      for (auto const& box : source.boxes) mine.push_back({source.rank, box});
    }
    auto const all = bed_.world().allGather(packAll(mine));

    std::map<unsigned, std::vector<Box>> boxes;
    for (auto const& need : mine) boxes[need.sender].push_back(need.box);
    for (auto const receiver : bed_.receivers()) {
      for (auto const& need : unpackAll<Need>(all[receiver])) {
        if (need.sender == bed_.world().rank()) boxes[receiver].push_back(need.box);
      }
    }
    std::vector<PeerBoxes> shares;
    for (auto const& [peer, list] : boxes) {
      shares.push_back({peer, list, endOf(shares), detail::bytesOf(bed_.layout().spec, list)});
    }
    return shares;
  }

  static Bytes endOf(std::vector<PeerBoxes> const& shares) {
    return shares.empty() ? 0 : shares.back().offset + shares.back().size;
  }

  std::vector<Duration> stageThrough(std::vector<PeerBoxes> const& shares, Memory memory) {
    auto const& layout = bed_.layout();
    auto const buffer = link_.registerMemory(*buffers_.emplace_back(touched(memory, endOf(shares), layout.memory)));
    auto const copier = detail::Copier::create(layout.memory);
    detail::Paged const paged{&layout, &bed_.request().blocks};

    auto const gatherAndSend = [&] {
      for (auto const& share : shares) {
        link_.awaitSignal(share.peer);
        copier->run({share.boxes, paged, detail::Dense{buffer.data + share.offset}});
        link_.send(share.peer, buffer.slice(share.offset, share.size));
      }
      link_.drain();
    };
    auto const receiveAndScatter = [&] {
      for (auto const& share : shares) {
        link_.receive(share.peer, buffer.slice(share.offset, share.size));
        link_.signal(share.peer);
      }
      link_.drain();
      for (auto const& share : shares) copier->run({share.boxes, detail::Dense{buffer.data + share.offset}, paged});
    };
    return measure("serial_staged", [&] { bed_.sends() ? gatherAndSend() : receiveAndScatter(); });
  }

  Testbed& bed_;
  detail::cuda::DeviceScope scope_;  ///< UCX works in the thread's current CUDA context.
  std::vector<std::shared_ptr<Allocation>> buffers_;
  UcxLink link_;
  detail::Plan plan_;
  bool ucxReachesPools_ = false;
};

}  // namespace

std::map<std::string, Timing> measureBaselines(Testbed& bed, Route const& route) {
  // Between ranks that share a GPU, NCCL is made to use sockets.
  Baselines baselines(bed, route.link == Link::Tcp || (route.link == Link::Nccl && bed.self().gpusAreShared));
  std::map<std::string, Timing> timings;
  timings["per_fragment"] = baselines.perFragment();
  timings["serial_staged"] = baselines.serialStaged();
  baselines.close();
  return timings;
}

}  // namespace kvferry::benchmarks
