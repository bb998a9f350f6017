#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "kvferry/detail/plan.hpp"
#include "kvferry/lookup.hpp"
#include "kvferry/outcome.hpp"
#include "kvferry/ticket.hpp"

/// The control channel's messages. docs/protocol.md gives their encoding and order.
namespace kvferry::detail::wire {

inline constexpr std::uint32_t kOldestVersion = 1;
inline constexpr std::uint32_t kNewestVersion = 1;

/// Names one fetch's dealings with one sender.
using Attempt = std::uint64_t;

/// How the id of each offer that a look-up makes begins, so that a peer cannot take an id of the caller's.
inline constexpr std::string_view kPrefixIdStart = "kvferry-prefix-";

/// Of the look-ups that a sender has yet to answer.
inline constexpr Tokens kMostUnansweredTokens = 2 * kMaxLookupTokens;

/// What decides the links to a node, and their protection.
struct Network {
  std::string host;           ///< sharedMemoryDomain()
  std::vector<Link> links;    ///< Of SharedMemory and Rdma, those that its UCX has.
  std::vector<Link> trusted;  ///< TransceiverOptions::trustedLinks
  bool gpuSlots = false;
  std::string problem;  ///< Why UCX did not start, if it did not.

  std::optional<std::uint32_t> codec;  ///< The newest version of encoded chunks that it takes, unless it takes none.
  std::optional<bool> alwaysEncodes;   ///< Its compression is On.
};

/// What each end says of itself.
struct Identity {
  Descriptor descriptor;
  std::string spec;  ///< CacheSpec::toJson
  std::vector<std::uint32_t> blockSizes;
  bool gpu = false;
  std::vector<std::string> paths;  ///< The staged paths that it can serve.
  std::uint32_t lanes = 0;
  Bytes chunkBytes = 0;

  /// Release 0.1.0 leaves it out. A node that has it can encrypt, and knows Probe and early credits.
  std::optional<Network> network;
};

// Either direction.

struct Ping {};
struct Pong {};

/// The last message of a connection that its writer closes for a reason.
struct Goodbye {
  std::string code;
  std::string message;
};

/// For the other end of the data channel.
struct Signal {
  std::string bytes;
};

/// A message of a later release, which is ignored.
struct Unknown {};

// Receiver to sender.

struct Hello {
  std::uint32_t oldestVersion = kOldestVersion;
  std::uint32_t newestVersion = kNewestVersion;
  std::optional<Identity> identity;  ///< Not read if there is no version in common.

  /// If true, the dialler only asks who the sender is, and needs no identity. The Welcome then names no pool, and the
  /// connection is still ungreeted.
  std::optional<bool> inquiry;
};

/// Asks for a data channel.
struct Open {
  std::uint32_t lanes = 0;
  std::optional<std::string> path;  ///< One of the sender's Identity::paths. Release 0.1.0 leaves out all three.
  std::optional<bool> withoutTcp;   ///< UCX is to use shared memory or RDMA.
  std::optional<bool> hostSlots;    ///< Even if the link would gain from the GPU's.
};

/// Asks for a chunk of a known pattern, as a test of the data channel. It shares the tags of Credit.
struct Probe {
  std::uint64_t tag = 0;
  std::uint32_t lane = 0;
  Bytes bytes = 0;
};

struct Fetch {
  Attempt attempt = 0;
  std::string id;
  Descriptor sender;  ///< As the ticket has it.
  Tokens tokens = 0;
  std::vector<Tokens> crossTokens;  ///< For each Cross group.
  std::string salt;
  std::optional<std::uint64_t> tokenHash;
  Route route;
  std::optional<std::string> tokenDigest;

  /// Of Blocks::inputKey, or empty if there is no key. Release 0.1.0 leaves it out.
  std::optional<std::string> inputDigest;

  /// Credits may follow before the grant. They are served only if the offer is there and all ready when this arrives.
  std::optional<bool> early;

  /// The epoch of the Posting that the receiver took as its grant.
  std::optional<std::uint64_t> posted;
};

/// A chunk that the receiver has a slot for. It is answered on the data channel whatever becomes of the attempt.
struct Credit {
  Attempt attempt = 0;
  std::uint64_t tag = 0;
  std::uint32_t lane = 0;
  std::vector<Box> boxes;
  bool checksum = false;
  std::optional<Bytes> left;           ///< What the attempt has yet to ask for, which decides its turn.
  std::optional<bool> early;           ///< It was sent before the grant came.
  std::optional<std::uint32_t> codec;  ///< The chunk is to be encoded, in this version.
  std::optional<bool> held;            ///< It has no slot yet. It can be packed, and must then wait for a Go.
};

/// The held credits up to this tag have their slots.
struct Go {
  std::uint64_t tag = 0;
};

/// Asks for the checksum of cells that the receiver reads directly.
struct ChecksumRequest {
  Attempt attempt = 0;
  std::uint64_t tag = 0;
  std::vector<Box> boxes;
};

/// Asks whether the lease has held until now.
struct Check {
  Attempt attempt = 0;
};

/// Ends an attempt. One that succeeded also releases the offer.
struct Finish {
  Attempt attempt = 0;
  bool succeeded = false;
  Bytes bytes = 0;
  std::optional<Bytes> wireBytes;  ///< If not `bytes`.
};

struct Release {
  std::string id;
  std::uint64_t incarnation = 0;

  /// The rank's fetch has succeeded without reading this sender. That does not release a held offer.
  std::optional<bool> afterFetch;
};

struct Renew {
  std::string id;
  std::uint64_t incarnation = 0;
};

/// Asks the sender to offer its longest cached prefix of `tokens` as `id`. It is answered by one Found.
struct Find {
  std::string id;
  Descriptor sender;
  std::vector<std::int32_t> tokens;
  std::string salt;
  std::string inputKey;
};

/// No rank will fetch what that Find has offered, or is about to.
struct Drop {
  std::string id;
};

// Sender to receiver.

struct Welcome {
  std::uint32_t version = kNewestVersion;
  Identity identity;
  std::string pool;                  ///< Export::reference, or empty if the pool cannot be mapped.
  std::string poolProblem;           ///< Why not.
  std::optional<std::string> board;  ///< Export::reference of its OfferBoard.
  std::optional<bool> lookups;       ///< It answers Find, which release 0.1.0 ignores.
};

struct Found {
  std::string id;
  Tokens tokens = 0;  ///< With 0 there is no offer.
};

/// The offer exists and matches.
struct Grant {
  Attempt attempt = 0;
  std::vector<Tokens> ready;       ///< For each model layer.
  std::vector<BlockTable> tables;  ///< For the direct path only.

  /// If set, the tables are for this many leading tokens only, and Segment messages bring the rest.
  std::optional<Tokens> segmentEnd;

  /// Whether both sides gave a digest of the tokens. Release 0.1.0, which compares neither digest, leaves it out.
  std::optional<bool> vouched;

  /// Set if early credits are served, and then no Check is needed: each chunk was packed while the lease held.
  std::optional<std::string> payload;
};

/// The block tables for the tokens from the end of the last stretch to `end`.
struct Segment {
  Attempt attempt = 0;
  Tokens end = 0;
  std::vector<BlockTable> tables;
};

struct Ready {
  Attempt attempt = 0;
  Range layers;
  Tokens tokens = 0;
};

/// The checksum of a Credit's or a ChecksumRequest's cells.
struct ChecksumReply {
  Attempt attempt = 0;
  std::uint64_t tag = 0;
  std::uint64_t checksum = 0;
};

struct Confirm {
  Attempt attempt = 0;
  std::string payload;  ///< Once all the offer's data is ready.
};

/// Ends an attempt from the sender's side.
struct Refuse {
  static Refuse of(Attempt at, Error const& error) { return {at, std::string(toString(error.code())), error.what()}; }

  Attempt attempt = 0;
  std::string code;
  std::string message;
};

/// An offer that is all ready, on its sender's OfferBoard: which request it is, as in Fetch, and what Grant would say.
struct Posting {
  std::string id;
  Tokens tokens = 0;
  std::vector<Tokens> crossTokens;
  std::string salt;
  std::optional<std::uint64_t> tokenHash;
  std::optional<std::string> tokenDigest;
  std::string inputDigest;

  std::vector<BlockTable> tables;
  Tokens segmentEnd = 0;
  std::string payload;
};

std::vector<std::uint8_t> encodePosting(Posting const& posting);

/// Throws Protocol. Any bytes are safe to pass.
Posting decodePosting(std::span<std::uint8_t const> bytes);

using Message = std::variant<Unknown, Ping, Pong, Goodbye, Signal, Hello, Open, Probe, Fetch, Credit, Go,
                             ChecksumRequest, Check, Finish, Release, Renew, Welcome, Grant, Segment, Ready,
                             ChecksumReply, Confirm, Refuse, Find, Drop, Found>;

std::vector<std::uint8_t> encode(Message const& message);

/// Throws Protocol. Any bytes are safe to pass.
Message decode(std::span<std::uint8_t const> frame);

/// Whether both name the same rank of the same topology, whichever runs of it they name.
inline bool isSameRank(Descriptor const& a, Descriptor const& b) {
  return a.rank == b.rank && a.topology == b.topology;
}

/// An error that a peer reported, as this side should see it.
Error remoteError(std::string const& code, std::string const& message);

/// Throws InvalidArgument unless it is 1 to 256 printable characters without spaces.
void checkTransferId(std::string_view id);

}  // namespace kvferry::detail::wire
