#include "machine/job.hpp"

#include "kvferry/detail/check.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::transceiver {

Copy Job::copyOf(JobStage stage, Layout const& layout, std::byte* slotData) const {
  Paged const blocks{&layout, &access->blocks};
  if (stage == JobStage::Read) return {boxes, Paged{&mapping->layout, sourceBlocks.get()}, blocks, checksum};
  if (stage == JobStage::Checksum) return {boxes, blocks, Nowhere{}, checksum};
  KVFERRY_CHECK(slotData != nullptr);
  if (stage == JobStage::Pack) return {boxes, blocks, Dense{slotData}, checksum};
  KVFERRY_CHECK(stage == JobStage::Unpack);
  return {boxes, Dense{slotData}, blocks, checksum};
}

void Job::endCopy() {
  if (stage() == JobStage::Pack && copied) wireBytes = bytes;
  stages = stages.subspan(1);
}

void Job::endWire(Bytes moved, std::optional<Error> const& error) {
  wireError = error;
  wireBytes = error ? 0 : moved;
  if (stage() == JobStage::Receive && wireBytes != 0 && wireBytes != bytes) {
    copyError = makeError(ErrorCode::Corrupt, "a chunk of {} bytes was announced, and {} arrived", bytes, wireBytes);
  }
  // A receiver that could unpack the chunk where it arrived has done so already.
  bool const goesOn = wireBytes != 0 && !copyError && !copied;
  stages = stages.subspan(goesOn ? 1 : stages.size());
}

}  // namespace kvferry::detail::transceiver
