#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kvferry/detail/control.hpp"
#include "kvferry/detail/copy.hpp"
#include "machine/block_access.hpp"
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
/// exactly once, with its result filled in.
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

  /// Moves on from a stage that copies, whether or not it set `copied`.
  void endCopy();

  /// Runs Fill, Verify, Encrypt or Decrypt on a slot in host memory, and moves on.
  void runOnHost(std::span<std::byte> slotBytes, ChunkCipher const* cipher);

  /// Skips the stages that are left, except that a sender still declines the chunk.
  void abort(Error const& error);

  /// Moves on from Send or Receive. A chunk that did not arrive whole ends the job.
  void endWire(Bytes moved, std::optional<Error> const& error);

  /// Its length on the wire, unless it is declined.
  Bytes wholeWireBytes() const { return bytes + (encrypted ? ChunkCipher::kOverhead : 0); }
};

}  // namespace kvferry::detail::transceiver
