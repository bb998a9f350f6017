#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <variant>

#include "kvferry/detail/pool_layout.hpp"
#include "kvferry/kv_cache_manager.hpp"
#include "kvferry/outcome.hpp"
#include "kvferry/transceiver_options.hpp"

/// What a test asks of a peer process. Both are the same program, so commands and replies cross as their bytes.
namespace kvferry::test {

using namespace std::chrono_literals;

/// A deadline that no test reaches.
inline constexpr Duration kNever = 1h;

class Text {
 public:
  Text() = default;
  Text(std::string const& text) { text.copy(letters_.data(), letters_.size() - 1); }
  Text(char const* text) : Text(std::string(text)) {}

  std::string str() const { return letters_.data(); }

 private:
  std::array<char, 512> letters_{};
};

struct Nothing {};

/// Whose memory the cache lies in.
enum class Storage {
  Pool,          ///< kvferry's.
  LayerTensors,  ///< One cudaMalloc for each layer, as an engine has.
  StreamOrdered  ///< The same from cudaMallocAsync, which cannot be exported.
};

/// Makes the pool and the transceiver. The reply is the descriptor.
struct Setup {
  using Reply = Text;
  Path path = Path::Auto;
  Memory memory;
  Storage storage = Storage::Pool;
  detail::MemoryOrder order = detail::MemoryOrder::TokenMajor;
  std::uint32_t blocks = 128;
  Text listen;  ///< By default a port on loopback, which a restart keeps.
  Text dataInterface;
  Text secret;
  bool checksum = false;
  Duration peerTimeout = kNever;
  unsigned lanes = 2;
  Bytes chunkBytes = 32_KiB;
  std::optional<Bytes> stagingBytes;
  std::optional<Bytes> fallbackBytes;
  bool trustsTcp = false;
  Compression compression = Compression::Auto;
  bool compressible = false;  ///< Most requests have values that compress. For host memory, and alike on both sides.

  /// With one, the process is also hidden from its peers, as in a container: see hideSelf().
  Text socketDir;

  /// With one, it answers look-ups.
  std::optional<Duration> prefixLease;
};

struct Stop {
  using Reply = Nothing;
};

/// What a transfer is told to follow. It stalls until Unblock.
enum class Blocker { None, Condition, Stream, Event };

/// Starts an offer or a fetch in blocks of its own. The reply is false if the pool is full.
struct Begin {
  using Reply = bool;
  TransferKind kind = TransferKind::Offer;
  Text id;
  Text context;  ///< For a fetch, the descriptor of its ticket.
  Tokens tokens = 200;
  Duration limit = kNever;  ///< The lease or the timeout.
  bool streaming = false;

  /// An offer's blocks are written only behind the blocker. So is the wipe of a fetch's whole pool.
  Blocker blocker = Blocker::None;
  bool wipes = false;

  bool growing = false;  ///< A streaming offer starts with an empty block table.
  bool hold = false;
  std::optional<TokenId> prompt;  ///< For the fetch of a prefix, the first token of the look-up that found it.
};

/// Writes layers of a streaming offer, and marks them ready.
struct MarkLayers {
  using Reply = Nothing;
  Text id;
  Range layers;
  Blocker blocker = Blocker::None;
};

/// Writes a growing offer's tokens up to this many, adds their blocks, and marks them ready.
struct MarkTokens {
  using Reply = Nothing;
  Text id;
  Tokens tokens = 0;
};

/// A prompt's tokens count up from its first. Every peer that answers look-ups has this many of them.
inline Tokens cachedTokensOf(TokenId prompt) { return prompt % 8 == 0 ? 0 : static_cast<Tokens>(prompt % 250); }

/// Starts a look-up.
struct LookUp {
  using Reply = Nothing;
  TokenId prompt = 0;
  Tokens tokens = 1;
  Text context;
  Duration limit = kNever;
};

struct Found {
  TokenId prompt = 0;
  Tokens tokens = 0;
  Text id;  ///< Of a hit's ticket.
};

/// Takes the result of any look-up that has ended.
struct TakeFound {
  using Reply = std::optional<Found>;
};

struct Unblock {
  using Reply = Nothing;
};

struct Cancel {
  using Reply = Nothing;
  Text id;
};

struct Release {
  using Reply = Nothing;
  Text id;
  Text context;
};

struct Probe {
  using Reply = Nothing;
  Text address;
};

struct Ending {
  Text id;
  std::optional<ErrorCode> error;
  Text message;
  Path path = Path::Auto;
  Link link = Link::None;
  Text reason;
  Bytes bytes = 0;
  TimePoint seen;  ///< On the clock that all processes of a host share.
  Bytes wireBytes = 0;
  bool encrypted = false;
  bool vouched = false;
};

/// Takes a transfer's ending, if it comes within the limit. With no id, it takes any that is there.
struct Await {
  using Reply = std::optional<Ending>;
  Text id;
  Duration limit{};
};

/// Waits for a layer of a fetch, and checks its bytes.
struct AwaitLayer {
  using Reply = Nothing;
  Text id;
  std::uint32_t layer = 0;
};

/// The phase of a transfer, or nothing once it has ended.
struct AskPhase {
  using Reply = Text;
  Text id;
};

/// Starts threads that each make one transfer after another, until one fails.
struct Load {
  using Reply = Nothing;
  TransferKind kind = TransferKind::Offer;
  Text name;
  Text context;
  Tokens tokens = 1;
  unsigned threads = 4;
  unsigned count = ~0U;  ///< For each thread.
  bool cancels = false;  ///< Every other fetch is cancelled at a random moment, and made again.
};

struct Tally {
  unsigned running = 0;
  std::uint64_t succeeded = 0;
  std::uint64_t cancelled = 0;
  std::array<Ending, 8> failures;
  unsigned failed = 0;
};

struct AskTally {
  using Reply = Tally;
};

/// Cancels every transfer, and ends the load.
struct CancelAll {
  using Reply = Nothing;
};

/// Offers and cancels this many ids, which fills the table of ended ones.
struct UseUpIds {
  using Reply = Nothing;
  unsigned count = 0;
};

struct Vitals {
  std::size_t descriptors = 0;
  std::size_t threads = 0;
  std::size_t sharedMappings = 0;  ///< Of memfds and /dev/shm.
  Bytes privateBytes = 0;          ///< Resident.
  Bytes heapBytes = 0;             ///< Allocated and not freed. A sanitizer's allocator reports none.
  Bytes freeGpuBytes = 0;
  std::size_t peers = 0;
  std::size_t transfers = 0;  ///< That hold blocks.
  Bytes usedStaging = 0;
  Bytes allocatedStaging = 0;
};

struct AskVitals {
  using Reply = Vitals;
};

/// The first broken promise that the peer has seen, after a look at every byte that no transfer holds. Empty if none.
struct Audit {
  using Reply = Text;
};

/// The HOST:PORT of each of the process's TCP listeners, separated by spaces.
struct AskListeners {
  using Reply = Text;
};

/// Whether the process can open another's descriptors through /proc.
struct CanSee {
  using Reply = bool;
  int pid = 0;
};

struct AskUcxVersion {
  using Reply = Text;
};

/// Moves the process into a network namespace of its own. The reply is why it cannot, or empty.
struct Isolate {
  using Reply = Text;
};

/// Runs `ip` inside that namespace. The reply is whether it succeeded.
struct RunIp {
  using Reply = bool;
  Text arguments;
};

using Command = std::variant<Setup, Stop, Begin, MarkLayers, Unblock, Cancel, Release, Probe, Await, AwaitLayer,
                             AskPhase, Load, AskTally, CancelAll, UseUpIds, AskVitals, Audit, AskListeners,
                             AskUcxVersion, Isolate, RunIp, MarkTokens, LookUp, TakeFound, CanSee>;

/// The last alternative is what the command threw.
struct Thrown {
  Text what;
};
using Reply = std::variant<Nothing, bool, Text, std::optional<Ending>, std::optional<Found>, Tally, Vitals, Thrown>;

static_assert(std::is_trivially_copyable_v<Command> && std::is_trivially_copyable_v<Reply>);

/// The main function of a peer process, which serves commands on its standard input until that closes.
int serveCommands(Memory memory);

}  // namespace kvferry::test
