#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kvferry/detail/address.hpp"
#include "kvferry/detail/chunk_cipher.hpp"
#include "kvferry/detail/data_preface.hpp"
#include "kvferry/detail/system.hpp"
#include "kvferry/error.hpp"
#include "kvferry/units.hpp"

namespace kvferry::detail {

/// The secrets in a file, one on each line. Blank lines, surrounding white space and a byte order mark are ignored.
/// Throws System if it cannot be read, and InvalidArgument if it holds none or checkSecrets() refuses them.
std::vector<std::string> readSecretFile(std::string const& path);

/// From KVFERRY_SECRET, or else from the file that KVFERRY_SECRET_FILE names. Empty if neither is set.
std::vector<std::string> secretsFromEnvironment();

/// Throws InvalidArgument for a secret shorter than 16 bytes, or for more than four.
void checkSecrets(std::vector<std::string> const& secrets);

/// Never reused within a process.
using ConnectionId = std::uint64_t;

/// Ordered frames between nodes, over TCP or TLS 1.3, and the one thread that serves them.
class ControlPlane {
 public:
  static constexpr Bytes kMaxFrameBytes = 64_MiB;

  struct Options {
    Address listen;

    /// If any, connections use TLS 1.3 with a pre-shared key, and two nodes connect if they have a secret in common.
    std::vector<std::string> secrets;

    /// Allows listening beyond loopback with no secret.
    bool insecure = false;

    /// For resolving, connecting and authenticating together, in both directions.
    Duration connectTimeout = std::chrono::seconds(10);

    /// Inbound. One more is told so and closed, and its dialler sees Busy.
    std::size_t maxConnections = 4096;

    /// How long the thread keeps polling after an event, before it sleeps.
    Duration spin{};
  };

  /// Called on the control thread, and never from inside a call to the control plane.
  class Handler {
   public:
    virtual ~Handler() = default;

    /// An authenticated peer has connected from `remote`.
    virtual void onAccepted(ConnectionId connection, std::string const& remote) = 0;
    virtual void onDialled(ConnectionId connection) = 0;
    virtual void onFrame(ConnectionId connection, std::span<std::uint8_t const> frame) = 0;

    /// A connection to this port is for chunks. Nothing has been checked but the preface's magic.
    virtual void onDataConnection(DataPreface const& /*preface*/, FileDescriptor /*socket*/) {}

    /// The last call for a connection or a failed dial: Unreachable, Unauthenticated, Busy, Protocol, PeerLost or
    /// System.
    virtual void onClosed(ConnectionId connection, Error const& error) = 0;

    /// Follows each burst of calls, posted tasks included, and also runs at the time that it last returned.
    /// Frames sent during the burst and this call leave together after it.
    virtual TimePoint onIdle() = 0;

    /// Something threw that should not have: a posted task, one of the calls above, or the control plane itself.
    /// Memory may be exhausted. The thread goes on afterwards unless this calls stop(). The default logs and stops.
    virtual void onFault(std::exception_ptr error) noexcept;
  };

  /// Binds and listens. Throws System for a port in use, and InvalidArgument for an unprotected non-loopback address.
  static std::unique_ptr<ControlPlane> create(Options const& options, Handler& handler);

  /// Stops first.
  virtual ~ControlPlane() = default;

  /// The numeric address and the port that were bound.
  virtual Address const& address() const = 0;

  virtual void start() = 0;

  /// Writes what can be written without waiting, closes every socket and joins the thread. Later tasks are dropped.
  /// On the control thread it allocates nothing and returns at once; the thread ends after one more onIdle().
  virtual void stop() = 0;

  /// Runs `task` on the control thread, in order. Thread-safe, and the only call that is, apart from stop().
  virtual void post(std::function<void()> task) = 0;

  virtual ConnectionId dial(Address const& address) = 0;

  /// What a data channel takes from its control connection.
  struct Session {
    Address reached;                            ///< Numeric, if this side dialled.
    std::shared_ptr<ChunkCipher const> cipher;  ///< Keyed by the TLS session, if there is one.
  };

  /// Throws PeerLost unless the connection is open.
  virtual Session session(ConnectionId connection) const = 0;

  /// Does nothing on a closed connection. A peer that lets too much queue up is closed with PeerLost.
  /// Throws InvalidArgument for a frame above kMaxFrameBytes.
  virtual void send(ConnectionId connection, std::span<std::uint8_t const> frame) = 0;

  /// Frames already sent still get a bounded time to leave. The handler hears no more of this connection.
  virtual void close(ConnectionId connection) = 0;
};

}  // namespace kvferry::detail
