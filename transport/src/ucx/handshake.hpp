#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "channel/session.hpp"
#include "ucx/marker.hpp"
#include "ucx/route.hpp"
#include "ucx/settings.hpp"

namespace kvferry::detail::ucx {

/// What one end can do.
struct Abilities {
  std::string version;
  std::string address;  ///< Of any one of its network workers.
  Segments segments;
  bool tcpOnly = false;
  bool sharedMemory = false;
  bool rdma = false;
  bool gpu = false;  ///< Slots could lie on a GPU.
  bool cuda = false;
  bool gpuDirectRdma = false;

  // Where UCX has CUDA IPC: the slots' GPU, and the Export of a little memory on it, for a peer to try to map.
  Memory ipcGpu;
  std::string gpuUuid;
  std::string gpuSample;
};

/// How the two ends of a UCX channel meet:
///
///     sending end                      receiving end
///     "hello"     abilities, marker ▶
///                                    ◀ "welcome"  abilities, key, each lane's address
///     a probe on each lane, by UCX  ▶
///     "dialled"   lanes' addresses  ▶  (on one host, or over plain TCP, where the probe then goes the other way)
///                                    ◀ "heard"
///     "ready"     link, reason      ▶
class Handshake final : public ChannelSession {
 public:
  /// What the lanes need in order to start. It does not change once terms() has returned it.
  struct Terms {
    std::uint64_t key = 0;
    bool sameHost = false;
    std::string peerVersion;
    Segments peerSegments;
    std::optional<PeerMarker> peerMarker;  ///< At the receiving end, if sameHost.
    std::string peerGpuSample;             ///< Likewise, if the two ends have different GPUs.
    std::vector<std::string> addresses;    ///< One a lane at the sending end, and only one at the other.
  };

  Handshake(Channel::End end, unsigned lanes, Channel::Events events, Abilities own,
            std::function<void(unsigned)> wake);

  void start();
  Abilities const& own() const { return own_; }
  Terms const* terms() const { return agreed_.load(std::memory_order_acquire) ? &terms_ : nullptr; }

  /// Neither shared memory nor RDMA is possible. At the receiving end this can become true until "welcome" is sent.
  bool plainTcp() const { return plainTcp_; }

  /// At a receiving end that dials back, once they are known.
  std::vector<std::string> const* returnAddresses() const {
    return dialled_.load(std::memory_order_acquire) ? &returnAddresses_ : nullptr;
  }

  // What the first lane of the receiving end may report before it listens.
  void laneFoundOnlyTcp();
  void laneCannotMapPeerGpu(std::string const& why);

  // What each lane reports.
  void laneListens(unsigned lane, std::string address);
  void laneHeard();
  void laneProbed(Route const& route);
  void laneLetGo();

 private:
  enum class Step { Hello, Welcome, Dialled, Heard, Ready, Working };

  void handle(ChannelSignal const& signal) override;
  void onEnded() override { wakeLanes(); }

  ChannelSignal introduction(std::string type) const;
  void meet(ChannelSignal const& introduction);
  void onHello(ChannelSignal const& signal);
  void onWelcome(ChannelSignal const& signal);
  void onDialled(ChannelSignal const& signal);
  std::vector<std::string> addressesIn(ChannelSignal const& signal, unsigned count) const;
  void onReady(ChannelSignal const& signal);
  void agree(bool onlyTcpFound);
  void finishIfProbed();
  Link chooseLink() const;
  std::string whyNotFaster(Link link) const;
  void becomeReady(Link link, std::string reason);
  void wakeLanes() const;

  Abilities const own_;
  std::function<void(unsigned)> const wake_;
  Abilities peer_;
  Terms terms_;
  std::atomic<bool> agreed_ = false;
  std::atomic<bool> plainTcp_ = false;
  std::string whyNoCudaIpc_;
  std::vector<std::string> returnAddresses_;
  std::atomic<bool> dialled_ = false;
  Step awaited_;
  std::optional<Marker> marker_;
  std::vector<std::string> ownAddresses_;
  std::vector<Route> routes_;
  unsigned listening_ = 0;
  unsigned heard_ = 0;
  unsigned letGo_ = 0;
  bool rdmaReads_ = false;
};

}  // namespace kvferry::detail::ucx
