#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "kvferry/memory.hpp"
#include "kvferry/outcome.hpp"
#include "kvferry/spec.hpp"

namespace kvferry {

/// Whether staged chunks are compressed, without loss. Off at either end wins, and then On at either end.
enum class Compression {
  Auto,  ///< Whenever it is measured to be faster on that channel.
  On,
  Off,
};

/// "auto", "on" or "off". Parsing throws InvalidArgument.
std::string_view toString(Compression compression) noexcept;
Compression parseCompression(std::string_view name);

/// What is left unset is chosen from the memory, the path and the machine. The two sides need not agree on any of
/// these, except that they need a path and a secret in common.
struct TransceiverOptions {
  std::string listen = "127.0.0.1:0";  ///< HOST:PORT for peers. Port 0 picks a free one.
  std::string advertise;               ///< HOST or HOST:PORT for tickets, if peers cannot dial `listen` as it is.
  std::string dataInterface;           ///< UCX's interfaces and RDMA ports, separated by commas.
  std::string dataPorts;               ///< FIRST-LAST, for UCX's TCP listeners: allow four for each lane.

  Path path = Path::Auto;

  /// If not empty, a fetch over any other link fails with LinkRefused.
  std::vector<Link> requireLinks;

  /// With a secret, messages and chunks are encrypted. Give two while rotating. If none is given here, they are read
  /// from KVFERRY_SECRET, or from the file that KVFERRY_SECRET_FILE names, one on each line.
  std::vector<std::string> secrets;

  /// Allows listening beyond loopback with no secret.
  bool insecure = false;

  /// Verifies every fetch with an end-to-end checksum. The receiver's setting decides.
  bool checksum = false;

  Duration lease = std::chrono::seconds(30);        ///< How long an offer lasts without renewal.
  Duration maxLease = std::chrono::minutes(10);     ///< The age past which renewal cannot extend an offer.
  Duration timeout = std::chrono::seconds(30);      ///< How long a fetch may go without progress.
  Duration peerTimeout = std::chrono::seconds(10);  ///< How long a peer, or a GPU, may show no sign of life.

  std::optional<unsigned> lanes;    ///< Threads that copy and send.
  std::optional<Bytes> chunkBytes;  ///< The size of a staging slot.

  /// Staging allocated at start-up, which the two directions share. For a cache on a GPU, half of it is there and half
  /// pinned on the host. With 0, all staging comes from the fallback pool.
  std::optional<Bytes> stagingBytes;

  /// The most that is allocated later, under load. By default the two together are at most 256 MiB in each memory.
  std::optional<Bytes> fallbackBytes;

  /// The most SMs that one copy kernel takes.
  std::optional<unsigned> maxSms;

  /// Transfers whose outcomes have not been taken yet. One more throws Busy.
  std::size_t maxTransfers = 65536;

  /// How many of the latest events takeTrace() keeps.
  std::size_t traceEvents = 0;

  Compression compression = Compression::Auto;

  /// A folder for Unix sockets. Ranks of one user that share it take the direct path even from separate containers.
  std::string socketDir;

  /// Rdma or Tcp: links on which chunks go in clear despite a secret, if both sides name them. GPUDirect needs that.
  std::vector<Link> trustedLinks;
};

/// The most staging that a transceiver with these options will ever hold, on the host and on the GPU.
struct StagingLimit {
  Bytes hostBytes = 0;
  Bytes gpuBytes = 0;

  /// What to set aside from a budget for `memory`.
  Bytes in(Memory memory) const { return memory.isCuda() ? gpuBytes : hostBytes; }
};

/// Needs no GPU, and allocates nothing. Throws InvalidArgument for options that contradict each other.
StagingLimit stagingLimit(CacheSpec const& spec, Memory memory, TransceiverOptions const& options = {});

}  // namespace kvferry
