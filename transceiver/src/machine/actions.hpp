#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kvferry/cache_trans_buffer_manager.hpp"
#include "kvferry/detail/gate.hpp"
#include "kvferry/detail/transport.hpp"
#include "machine/job.hpp"

/// What the state machines ask of the world. The runtime does it with threads and sockets, and the simulator with a
/// seeded queue of events.
namespace kvferry::detail::transceiver {

/// What carries a data channel.
enum class Carrier {
  Ucx,
  UcxWithoutTcp,  ///< Over shared memory or RDMA. A node whose UCX has TCP anyway uses that one.
  Tcp,
  Nccl,
};

/// None of these blocks, runs the caller's code or calls back into the machine. Results arrive later, as events.
class Actions {
 public:
  virtual ~Actions() = default;

  /// Answered by onDialled or onClosed.
  virtual ConnectionId dial(std::string const& address) = 0;
  virtual void send(ConnectionId connection, wire::Message const& message) = 0;

  /// Closes the connection and its data channel. Their jobs still come back.
  virtual void close(ConnectionId connection) = 0;

  /// Answered by onMapped or onMapFailed.
  virtual void map(ConnectionId connection, wire::Welcome const& welcome) = 0;

  /// Answered by onChannelReady or onChannelFailed.
  virtual void openChannel(ConnectionId connection, Carrier carrier, Channel::End end, unsigned lanes) = 0;
  virtual void signalChannel(ConnectionId connection, std::string const& bytes) = 0;

  /// Channel::bytesMoved, or 0 with no channel.
  virtual Bytes bytesMoved(ConnectionId connection) const = 0;

  /// Slots that are yet to be allocated count as free, so takeSlot() may give none for a while.
  virtual std::size_t freeSlots(Direction direction, bool gpu) const = 0;
  virtual std::optional<SlotId> takeSlot(Direction direction, bool gpu) = 0;
  virtual void returnSlot(SlotId slot) = 0;

  virtual void start(Job job) = 0;

  /// Answered by onPrefixFound.
  virtual void findPrefix(wire::Find lookup) = 0;

  virtual void layersArrived(BlockAccess const& fetch, std::span<std::uint32_t const> layers) = 0;
  virtual void finish(BlockAccess const& transfer, Outcome outcome) = 0;
};

/// What the machines know of their node.
struct Settings {
  std::shared_ptr<Layout const> layout;
  wire::Welcome self;
  Path path = Path::Auto;
  std::vector<Link> requireLinks;
  bool hasSecret = false;
  bool checksum = false;
  Duration maxLease{};
  Duration peerTimeout{};
  std::size_t maxTransfers = 0;
  unsigned window = 0;       ///< The most slots for one peer.
  unsigned leastWindow = 8;  ///< The chunks that one peer may have in flight, however short its path.
  Bytes hostChunkBytes = std::numeric_limits<Bytes>::max();  ///< The longest chunk between two caches on hosts.
  OfferBoard* board = nullptr;                               ///< It outlives the machine.

  /// The block-table entries in a direct transfer's first segment.
  std::size_t segmentEntries = 4096;
};

/// Shared by the parts of one Machine.
struct MachineContext {
  Settings settings;
  Actions& actions;
  TimePoint now;

  /// A slot for a peer that holds `held`. It gets one only while it holds less than twice what is free: a lone peer can
  /// use two thirds of the slots, and however many peers stall, each leaves a third of the rest. The last slot is
  /// only for a peer that has none.
  std::optional<SlotId> slotFor(unsigned held, Direction direction, bool gpu) const {
    auto const free = actions.freeSlots(direction, gpu);
    if (held >= settings.window || held >= 2 * free || (free == 1 && held != 0)) return std::nullopt;
    return actions.takeSlot(direction, gpu);
  }
};

/// What a connection has done since the last heartbeat.
enum class Flow {
  Moving,     ///< It advanced, or has nothing to do.
  SettingUp,  ///< It is still waiting for the peer's greeting or data channel.
  Trying,     ///< The same, with a slower route to fall back on.
  Stalled,    ///< Chunks are in flight, and none has come back.
};

}  // namespace kvferry::detail::transceiver
