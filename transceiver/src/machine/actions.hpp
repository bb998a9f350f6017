#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kvferry/cache_trans_buffer_manager.hpp"
#include "kvferry/detail/control.hpp"
#include "kvferry/detail/gate.hpp"
#include "kvferry/detail/transport.hpp"
#include "machine/block_access.hpp"
#include "protocol/messages.hpp"

/// What the state machines ask of the world. The runtime does it with threads and sockets, and the simulator with a
/// seeded queue of events.
namespace kvferry::detail {

using SlotId = std::uint32_t;

/// A sender's pool, mapped into this process.
struct Mapping {
  Layout layout;
  Link link = Link::None;
  Bytes pieceBytes = 0;  ///< The most that one copy should move,
  unsigned lanes = 1;    ///< over how many lanes,
  Memory executor;       ///< on which processor,
  unsigned maxSms = 0;   ///< and on how much of it.
};

/// One piece of work for a lane. It comes back through Machine::onJobDone, exactly once, with its result filled in.
struct Job {
  enum class Kind {
    Read,     ///< Copy from a mapping into the blocks.
    Receive,  ///< Receive into the slot, then unpack into the blocks.
    Send,     ///< Pack the blocks into the slot, then send it. If they are out of reach, send no bytes.
    Decline,  ///< Send no bytes.
    Audit,    ///< Compute the blocks' checksum.
  };

  Kind kind = Kind::Read;
  ConnectionId connection = 0;
  wire::Attempt attempt = 0;
  std::uint64_t tag = 0;
  unsigned lane = 0;
  std::optional<SlotId> slot;

  std::shared_ptr<BlockAccess> access;
  std::vector<Box> boxes;
  Bytes bytes = 0;
  bool checksum = false;

  std::shared_ptr<Mapping const> mapping;      ///< For Read.
  std::shared_ptr<Blocks const> sourceBlocks;  ///< For Read.

  /// Set if the cells were copied: their checksum, or 0 if none was asked for.
  std::optional<std::uint64_t> copied;
  std::optional<Error> copyError;  ///< Fails the transfer.
  std::optional<Error> wireError;  ///< Fails the connection.
};

/// None of these blocks, throws or calls back into the machine. Results arrive later, as events.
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
  virtual void openChannel(ConnectionId connection, Channel::End end, unsigned lanes) = 0;
  virtual void signalChannel(ConnectionId connection, std::string const& bytes) = 0;

  virtual std::size_t freeSlots(Direction direction, bool gpu) const = 0;
  virtual std::optional<SlotId> takeSlot(Direction direction, bool gpu) = 0;
  virtual void returnSlot(SlotId slot) = 0;

  virtual void start(Job job) = 0;

  virtual void layersArrived(BlockAccess const& fetch, std::span<std::uint32_t const> layers) = 0;
  virtual void finish(BlockAccess const& transfer, Outcome outcome) = 0;
};

/// What the machines know of their node.
struct Settings {
  std::shared_ptr<Layout const> layout;
  wire::Welcome self;
  Path path = Path::Auto;
  std::vector<Link> requireLinks;
  bool checksum = false;
  Duration maxLease{};
  Duration peerTimeout{};
  std::size_t maxTransfers = 0;
  unsigned window = 0;  ///< The most chunks in flight with one peer.

  /// The block-table entries in a direct transfer's first stretch.
  std::size_t stretchEntries = 4096;
};

/// Shared by the parts of one Machine.
struct Context {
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
  Stalled,    ///< Chunks are in flight, and none has come back.
};

}  // namespace kvferry::detail
