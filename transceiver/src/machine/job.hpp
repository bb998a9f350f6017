#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kvferry/detail/control.hpp"
#include "kvferry/detail/copy.hpp"
#include "machine/block_access.hpp"
#include "machine/offer_board.hpp"
#include "protocol/messages.hpp"

namespace kvferry::detail::transceiver {

using SlotId = std::uint32_t;

/// A sender's pool, mapped into this process.
struct Mapping {
  Layout layout;
  Link link = Link::None;
  Bytes pieceBytes = 0;  ///< The most that one copy should move,
  unsigned lanes = 1;    ///< over how many lanes,
  Memory executor;       ///< on which processor,
  unsigned maxSms = 0;   ///< and on how much of it.
  unsigned depth = 3;    ///< The pieces queued for each lane, which hide the hand-overs between threads.

  /// If not 0, a piece takes this many tokens of every layer where it can, which suits pitched copies.
  Tokens sliceTokens = 0;

  BoardView board;
};

enum class JobStage {
  Read,      ///< Copy from a mapping into the blocks.
  Checksum,  ///< Only compute the blocks' checksum.
  Pack,      ///< Copy from the blocks into the slot.
  Fill,      ///< Write a probe's pattern into the slot.
  Encrypt,   ///< In the slot. It is skipped unless the job is `encrypted`, as is Decrypt.
  Send,      ///< Send `wireBytes` of the slot. If nothing was packed that is none, which declines the credit.
  Receive,   ///< Receive into the slot.
  Decrypt,
  Unpack,  ///< Copy from the slot into the blocks.
  Verify,  ///< Compare the slot with a probe's pattern.
};

inline constexpr std::array kDirectStages{JobStage::Read};
inline constexpr std::array kChecksumStages{JobStage::Checksum};
inline constexpr std::array kSendingStages{JobStage::Pack, JobStage::Encrypt, JobStage::Send};
inline constexpr std::array kReceivingStages{JobStage::Receive, JobStage::Decrypt, JobStage::Unpack};
inline constexpr std::array kProbeSendingStages{JobStage::Fill, JobStage::Encrypt, JobStage::Send};
inline constexpr std::array kProbeReceivingStages{JobStage::Receive, JobStage::Decrypt, JobStage::Verify};

/// One piece of a transfer, which a lane takes through a list of stages. It comes back through Machine::onJobDone,
/// exactly once for each start, with its result filled in.
struct Job {
  TransferKind kind = TransferKind::Fetch;
  std::span<JobStage const> stages;  ///< Those that are left.
  ConnectionId connection = 0;
  wire::Attempt attempt = 0;
  std::uint64_t tag = 0;
  unsigned lane = 0;
  std::optional<SlotId> slot;

  std::shared_ptr<BlockAccess> access;  ///< Null for a probe, or if the attempt has ended.
  std::vector<Box> boxes;
  Bytes bytes = 0;  ///< Of the boxes' cells.
  Bytes left = 0;   ///< What its attempt had yet to ask for.
  bool checksum = false;
  bool encrypted = false;
  bool isProbe = false;
  bool isEarly = false;  ///< It was credited before the grant came.
  bool isHeld = false;   ///< Its credit went without a slot, so the sender must not send it before a Go.

  /// If the chunk is encoded, the most that it can come to.
  std::optional<Bytes> encodedLimit;

  /// The sender's pool and tables, on the direct route.
  std::shared_ptr<Mapping const> mapping;
  std::shared_ptr<Blocks const> sourceBlocks;

  Bytes wireBytes = 0;                  ///< The chunk's length in the slot and on the wire.
  std::optional<std::uint64_t> copied;  ///< Set if the cells were copied: their checksum, or 0 if none was asked for.
  std::optional<Error> copyError;       ///< Fails the transfer.
  std::optional<Error> wireError;       ///< Fails the connection.

  bool isDone() const { return stages.empty(); }
  JobStage stage() const { return stages.front(); }

  /// The copy that one of the stages Read, Checksum, Pack and Unpack makes.
  Copy copyOf(JobStage stage, Layout const& layout, std::byte* slotData) const;

  /// Takes the result of that copy.
  void noteCopied(Copier::Done const& done);

  /// Moves on from a stage that copies, whether or not it set `copied`.
  void endCopy();

  /// Runs Fill, Verify, Encrypt or Decrypt on a slot in host memory, and moves on.
  void runOnHost(std::span<std::byte> slotBytes, ChunkCipher const* cipher);

  /// Moves on from Encrypt or Decrypt, whoever does the work.
  void endEncrypt();
  void endDecrypt(bool isAuthentic);

  /// Skips the stages that are left, except that a sender still declines the chunk.
  void abort(Error const& error);

  /// Moves on from Send or Receive. A chunk that did not arrive whole ends the job.
  void endWire(Bytes moved, std::optional<Error> const& error);

  /// Whether a chunk of this length can be the one that was asked for.
  bool fits(Bytes arrived) const;

  /// Its length on the wire unless it is declined: exactly, or at most if it is encoded.
  Bytes wholeWireBytes() const { return encodedLimit.value_or(bytes) + overhead(); }

  /// What a chunk that has arrived came to, before it was encrypted.
  Bytes chunkBytes() const { return wireBytes - overhead(); }

  Bytes overhead() const { return encrypted ? ChunkCipher::kOverhead : 0; }
};

}  // namespace kvferry::detail::transceiver
