#pragma once

// The states of a UCX channel, each named for the signal that it awaits. "Dials back" is on one host or over plain TCP.
//
//   End        State    Event                         Action                                        Next
//   sending    Welcome  start()                       sends "hello": capabilities, marker
//                       "welcome"                     each lane dials and sends a probe             Heard
//              Heard    all lanes listen              sends "dialled": addresses, if it dials back
//                       "heard"                                                                     Working
//              Working  all lanes have probed         sends "ready": link, reason; reports ready
//   receiving  Hello    "hello"                       starts the lanes                              Dialled if it dials
//                                                                                                   back, or else Ready
//              Ready    lane 0 finds only TCP                                                       Dialled
//              either   all lanes listen              sends "welcome": capabilities, key, addresses
//              Dialled  "dialled"                     each lane dials back                          Ready
//              Ready    all lanes have had a probe    sends "heard"
//                       "ready"                       reports ready                                 Working
//
// A signal out of turn ends the channel, as does "goodbye" in any state.

#include <atomic>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "channel/session.hpp"
#include "ucx/marker.hpp"
#include "ucx/settings.hpp"
#include "ucx/workarounds.hpp"

namespace kvferry::detail::transport::ucx {

/// What one end can do.
struct Capabilities {
  std::string version;
  std::string address;  ///< Of any one of its network workers.
  Segments segments;
  bool tcpOnly = false;
  bool withoutTcp = false;
  bool devicesUnknown = false;  ///< UCX's list of them was not recognised, so none of those below is assumed.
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

/// The signals by which the two ends of a UCX channel agree on a link.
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

  Handshake(Channel::End end, unsigned lanes, Channel::Events events, Capabilities own,
            std::function<void(unsigned)> wake);

  void start();
  Capabilities const& own() const { return own_; }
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
  void laneProbed(EndpointTransports const& transports);
  void laneReleased();

 private:
  enum class Awaited { Hello, Welcome, Dialled, Heard, Ready, Working };

  void handle(ChannelSignal const& signal) override KVFERRY_REQUIRES(mutex_);
  void onEnded() override KVFERRY_REQUIRES(mutex_) { wakeLanes(); }

  ChannelSignal introduction(std::string type) const;
  void readIntroduction(ChannelSignal const& introduction) KVFERRY_REQUIRES(mutex_);
  void onHello(ChannelSignal const& signal) KVFERRY_REQUIRES(mutex_);
  void onWelcome(ChannelSignal const& signal) KVFERRY_REQUIRES(mutex_);
  void onDialled(ChannelSignal const& signal) KVFERRY_REQUIRES(mutex_);
  std::vector<std::string> addressesIn(ChannelSignal const& signal, unsigned count) const KVFERRY_REQUIRES(mutex_);
  void onReady(ChannelSignal const& signal) KVFERRY_REQUIRES(mutex_);
  void agree(bool onlyTcpFound) KVFERRY_REQUIRES(mutex_);
  void finishIfProbed() KVFERRY_REQUIRES(mutex_);
  Link chooseLink() const KVFERRY_REQUIRES(mutex_);
  std::string whyNotFaster(Link link) const KVFERRY_REQUIRES(mutex_);
  void becomeReady(Link link, std::string reason) KVFERRY_REQUIRES(mutex_);

  Capabilities const own_;
  Capabilities peer_ KVFERRY_GUARDED_BY(mutex_);
  Terms terms_;  ///< Written under the lock until agreed_ is set, and constant afterwards.
  std::atomic<bool> agreed_ = false;
  std::atomic<bool> plainTcp_ = false;
  std::string whyNoCudaIpc_ KVFERRY_GUARDED_BY(mutex_);
  std::vector<std::string> returnAddresses_;  ///< Likewise, with dialled_.
  std::atomic<bool> dialled_ = false;
  Awaited awaited_ KVFERRY_GUARDED_BY(mutex_);
  std::optional<Marker> marker_ KVFERRY_GUARDED_BY(mutex_);
  std::vector<std::string> ownAddresses_ KVFERRY_GUARDED_BY(mutex_);
  std::vector<EndpointTransports> transports_ KVFERRY_GUARDED_BY(mutex_);
  unsigned heard_ KVFERRY_GUARDED_BY(mutex_) = 0;
  unsigned released_ KVFERRY_GUARDED_BY(mutex_) = 0;
  bool rdmaReads_ KVFERRY_GUARDED_BY(mutex_) = false;
};

}  // namespace kvferry::detail::transport::ucx
