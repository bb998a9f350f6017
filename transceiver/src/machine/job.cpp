#include "machine/job.hpp"

#include <cstring>

#include "kvferry/detail/check.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::transceiver {
namespace {

void moveOn(Job& job) {
  job.stages = job.stages.subspan(1);
  bool const isCipher = !job.isDone() && (job.stage() == JobStage::Encrypt || job.stage() == JobStage::Decrypt);
  if (isCipher && (!job.encrypted || job.wireBytes == 0)) job.stages = job.stages.subspan(1);
}

/// The pattern is little-endian words that count up in odd steps, from a start that depends on the tag.
void runProbeStage(Job& job, std::span<std::byte> chunk) {
  constexpr std::uint64_t kStep = 0x9E3779B97F4A7C15;
  bool const fills = job.stage() == JobStage::Fill;
  std::uint64_t word = (job.tag << 32U) * kStep;
  std::uint64_t differences = 0;
  for (std::size_t at = 0; at + sizeof word <= chunk.size(); at += sizeof word) {
    word += kStep;
    if (fills) std::memcpy(&chunk[at], &word, sizeof word);
    std::uint64_t found = 0;
    std::memcpy(&found, &chunk[at], sizeof found);
    differences |= found ^ word;
  }
  if (differences != 0) fail(ErrorCode::Corrupt, "a test chunk arrived with other bytes than were sent");
  job.copied = 0;
  if (fills) job.wireBytes = job.bytes;
}

}  // namespace

Copy Job::copyOf(JobStage stage, Layout const& layout, std::byte* slotData) const {
  Paged const blocks{&layout, &access->blocks};
  if (stage == JobStage::Read) return {boxes, Paged{&mapping->layout, sourceBlocks.get()}, blocks, checksum};
  if (stage == JobStage::Checksum) return {boxes, blocks, Nowhere{}, checksum};
  KVFERRY_CHECK(slotData != nullptr);
  if (stage == JobStage::Pack)
    return {boxes, blocks, encodedLimit ? Side(Encoded{slotData}) : Dense{slotData}, checksum};
  KVFERRY_CHECK(stage == JobStage::Unpack);
  return {boxes, encodedLimit ? Side(Encoded{slotData, chunkBytes()}) : Dense{slotData}, blocks, checksum};
}

void Job::noteCopied(Copier::Done const& done) {
  if (done.malformed) {
    copyError = makeError(ErrorCode::Corrupt, "the compressed chunk {} is malformed", tag);
    return;
  }
  copied = done.checksum;
  if (kind == TransferKind::Offer && slot) wireBytes = encodedLimit ? done.encodedBytes : bytes;
}

void Job::endCopy() { moveOn(*this); }

bool Job::fits(Bytes arrived) const {
  return encodedLimit ? arrived > overhead() && arrived <= wholeWireBytes() : arrived == wholeWireBytes();
}

void Job::runOnHost(std::span<std::byte> slotBytes, ChunkCipher const* cipher) {
  KVFERRY_CHECK(wholeWireBytes() <= slotBytes.size() && (cipher != nullptr || !encrypted));
  try {
    if (stage() == JobStage::Encrypt) {
      cipher->encrypt(tag, slotBytes.first(wireBytes + overhead()));
      endEncrypt();
    } else if (stage() == JobStage::Decrypt) {
      endDecrypt(cipher->decrypt(tag, slotBytes.first(wireBytes)));
    } else {
      runProbeStage(*this, slotBytes.first(bytes));
      moveOn(*this);
    }
  } catch (Error const& error) {
    if (error.code() == ErrorCode::Internal) throw;
    abort(error);
  }
}

void Job::endEncrypt() {
  wireBytes += overhead();
  moveOn(*this);
}

void Job::endDecrypt(bool isAuthentic) {
  if (!isAuthentic) return abort(makeError(ErrorCode::Corrupt, "chunk {} was altered or replaced on its way", tag));
  moveOn(*this);
}

void Job::abort(Error const& error) {
  copyError = error;
  copied.reset();
  wireBytes = 0;
  stages = stages.last(stages.back() == JobStage::Send ? 1 : 0);
}

void Job::endWire(Bytes moved, std::optional<Error> const& error) {
  wireError = error;
  wireBytes = error ? 0 : moved;
  if (stage() == JobStage::Receive && wireBytes != 0 && !fits(wireBytes)) {
    copyError =
        makeError(ErrorCode::Corrupt, "a chunk of {} bytes was announced, and {} arrived", wholeWireBytes(), wireBytes);
  }
  // A receiver that could unpack the chunk where it arrived has done so already.
  if (wireBytes == 0 || copyError || copied) {
    stages = {};
  } else {
    moveOn(*this);
  }
}

}  // namespace kvferry::detail::transceiver
