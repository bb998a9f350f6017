#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "kvferry/detail/address.hpp"
#include "kvferry/detail/data_preface.hpp"
#include "kvferry/detail/system.hpp"
#include "kvferry/error.hpp"
#include "kvferry/link.hpp"
#include "kvferry/memory.hpp"
#include "kvferry/units.hpp"

/// Moves opaque chunks between staging slots. It knows nothing about caches, and has no deadlines of its own.
///
/// The caller runs the lanes: one thread each, which alone makes the calls that name that lane.
namespace kvferry::detail {

/// A slot, as Transport::registerBuffer returned it.
struct WireBuffer {
  std::byte* data = nullptr;
  Bytes capacity = 0;
  Memory memory;
  void* registration = nullptr;

  /// The caller may set this on a host slot whose chunks a GPU packs or unpacks, and so are not in the CPU's caches.
  bool servesGpu = false;
};

/// Told once, from Transport::progress on the operation's lane, and only when nothing can touch the buffer any more:
/// neither this process, nor a NIC, nor the peer.
class WireCompletion {
 public:
  /// `bytes` is the size that was sent or arrived.
  virtual void onWireDone(Bytes bytes, std::optional<Error> const& error) = 0;

  /// Offers a whole chunk where it has arrived, for the length of the call, which must not call the transport. If this
  /// returns true the bytes are not put in the slot. onWireDone follows either way.
  virtual bool takeInPlace(std::span<std::byte const> /*chunk*/) noexcept { return false; }

  /// Lends the memory where a chunk of `bytes` belongs, in place of the slot, until giveBack(), which must follow with
  /// no wait in between. Only a channel that borrows() calls these. If the result is empty, a receiver uses the slot,
  /// and a sender for which lends() is true declines.
  using Runs = std::span<std::span<std::byte> const>;
  static constexpr std::size_t kMostRuns = 1000;
  virtual bool lends() const { return false; }
  virtual Runs borrow(Bytes /*bytes*/) { return {}; }
  virtual void giveBack() {}

  /// A channel that showsPieces() passes each byte of a chunk of `bytes` through here once and in order, just before it
  /// is sent or just after it has arrived, unless it lies in lent memory. The piece is then in the CPU's cache, and may
  /// be changed. An Error that this throws fails the channel.
  virtual void onPiece(std::span<std::byte> /*piece*/, Bytes /*bytes*/) {}

 protected:
  ~WireCompletion() = default;
};

/// Chunks in one direction between two nodes. Lane i of one end talks to lane i of the other.
///
/// Each receive is answered by exactly one send with its tag, in either order, unless the channel closes. A send of no
/// bytes is how a sender declines, so single operations are never cancelled. Tags count up from 0 on each channel, a
/// lane posts its receives in their order, and a chunk can only ever arrive on the channel that it was sent on.
class Channel {
 public:
  enum class End { Sending, Receiving };

  struct Ready {
    Link link = Link::None;  ///< None if the channel works, but its library does not say over what.

    /// Whether this end should use GPU slots, because the link gains from them. Otherwise it uses host slots.
    bool gpuSlots = false;

    /// Why the link is not a faster one. Empty if it is the best there is.
    std::string reason;

    /// A chunk that has no receive yet waits in the link and costs no memory here. It holds up those behind it.
    bool holdsEarlyChunks = false;

    /// It uses no network device, whatever the slots' memory.
    bool sameHost = false;
  };

  /// Called from any thread, even inside a call to the channel, and not after close() has returned.
  struct Events {
    /// Bytes for the other end's onSignal, to be delivered reliably and in the order of these calls.
    std::function<void(std::string)> signal;
    std::function<void(Ready)> ready;

    /// At most once. The channel then behaves as if closed.
    std::function<void(Error)> failed;
  };

  /// Closes first, and never blocks.
  virtual ~Channel() = default;

  /// From any one thread at a time. Malformed bytes fail the channel.
  virtual void onSignal(std::string const& bytes) = 0;

  /// Tells a receiving end, straight after open(), the numeric address at which the peer's control port was reached.
  virtual void dial(Address const& /*peer*/) {}

  /// Whether it moves chunks straight from and into the memory that a WireCompletion lends.
  virtual bool borrows() const { return false; }

  /// Whether it calls WireCompletion::onPiece.
  virtual bool showsPieces() const { return false; }

  /// Grows while a chunk is on its way, if the back end can tell. From any thread.
  virtual Bytes bytesMoved() const { return 0; }

  /// After `ready`. With no bytes, `buffer` may be empty.
  virtual void send(unsigned lane, std::uint64_t tag, WireBuffer const& buffer, Bytes bytes, WireCompletion& done) = 0;
  virtual void receive(unsigned lane, std::uint64_t tag, WireBuffer const& buffer, WireCompletion& done) = 0;

  /// From any thread, without blocking. Pending and later operations fail with no help from the peer, except where the
  /// peer could still write to the buffer: that completion waits until the peer has closed its end or exited.
  virtual void close() = 0;
};

class Transport {
 public:
  struct Options {
    unsigned lanes = 1;
    Memory gpu;  ///< The GPU that slots may lie on, or the host if none does.

    /// Makes a lane call progress() soon. Called from any thread.
    std::function<void(unsigned lane)> wake;
  };

  /// The lanes have stopped. Pending operations are abandoned without their completions, and no buffer is touched by
  /// this process afterwards. Channels may outlive the transport, closed.
  virtual ~Transport() = default;

  struct Abilities {
    bool gpuSlots = false;  ///< Some channel could ask for them.
    bool sharedMemory = false;
    bool rdma = false;
  };
  virtual Abilities abilities() const = 0;

  /// Registers a slot until the transport is destroyed. From one thread at a time, which may be any, while the other
  /// calls go on. It can take milliseconds.
  virtual WireBuffer registerBuffer(std::byte* data, Bytes size, Memory memory) = 0;

  /// Starts one end of a channel over the first `lanes` lanes, without blocking. From one thread at a time.
  /// The two ends compare versions, and one that cannot work fails with Mismatch, naming both.
  virtual std::shared_ptr<Channel> open(Channel::End end, unsigned lanes, Channel::Events events) = 0;

  /// Offers a data connection that the control port has accepted. It is closed unless a sending end awaits it.
  /// From the thread that calls open().
  virtual void adopt(DataPreface const& /*preface*/, FileDescriptor /*socket*/) {}

  /// Returns whether anything happened.
  virtual bool progress(unsigned lane) = 0;

  /// How a lane may sleep once progress() has returned false.
  struct Sleep {
    int fd = -1;                     ///< Until this is readable, if it is not -1, or until `wake`,
    std::optional<Duration> atMost;  ///< and for no longer than this. Zero means call progress() again.
  };
  virtual Sleep prepareSleep(unsigned lane) = 0;
};

struct UcxOptions {
  bool tcpOnly = false;
  bool withoutTcp = false;               ///< It then listens on no port, and fails a channel that would need one.
  bool hostCache = false;                ///< Its chunks then travel over TCP in one piece, which takeInPlace() can use.
  std::string listenHost = "127.0.0.1";  ///< Numeric. TCP uses its interface, or all of them for a wildcard.
  std::string dataInterface;             ///< Overrides that: interface names, separated by commas.
  std::string dataPorts;                 ///< "FIRST-LAST". Any port if empty.
};

/// These throw Unsupported, InvalidArgument or System, with the cause.
std::unique_ptr<Transport> makeTcpTransport(Transport::Options const& options);
std::unique_ptr<Transport> makeUcxTransport(Transport::Options const& options, UcxOptions const& ucxOptions);
std::unique_ptr<Transport> makeNcclTransport(Transport::Options const& options);

/// Equal in two processes if UCX could share memory between them: they have one kernel, user, and PID and IPC
/// namespace.
std::string sharedMemoryDomain();

}  // namespace kvferry::detail
