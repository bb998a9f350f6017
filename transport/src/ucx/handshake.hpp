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
  Segments segments;
  bool tcpOnly = false;
  bool sharedMemory = false;
  bool rdma = false;
  bool gpu = false;  ///< Slots could lie on a GPU.
  bool cuda = false;
  bool gpuDirectRdma = false;
};

/// How the two ends of a UCX channel meet:
///
///     sending end                      receiving end
///     "hello"     abilities, marker ▶
///                                    ◀ "welcome"  abilities, key, each lane's address
///     a probe on each lane, by UCX  ▶
///                                    ◀ "heard"
///     "ready"     link, reason      ▶
class Handshake final : public Session {
 public:
  /// What the lanes need in order to start. It does not change once terms() has returned it.
  struct Terms {
    std::uint64_t key = 0;
    bool sameHost = false;
    Segments peerSegments;
    std::optional<PeerMarker> peerMarker;  ///< At the receiving end, if sameHost.
    std::vector<std::string> addresses;    ///< At the sending end.
  };

  Handshake(Channel::End end, unsigned lanes, Channel::Events events, Abilities own,
            std::function<void(unsigned)> wake);

  void start();
  Abilities const& own() const { return own_; }
  Terms const* terms() const { return agreed_.load(std::memory_order_acquire) ? &terms_ : nullptr; }

  // Each lane of a receiving end reports the first two, and each lane of a sending end the others.
  void laneListens(unsigned lane, std::string address);
  void laneHeard();
  void laneProbed(Route const& route);
  void laneLetGo();

 private:
  enum class Step { Hello, Welcome, Heard, Ready, Working };

  void handle(Signal const& signal) override;
  void onEnded() override { wakeLanes(); }

  Signal introduction(std::string type) const;
  void meet(Signal const& introduction);
  void onHello(Signal const& signal);
  void onWelcome(Signal const& signal);
  void onReady(Signal const& signal);
  void agree();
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
