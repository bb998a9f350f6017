#include "tcp/framing.hpp"

#include <algorithm>

#include "channel/signal.hpp"
#include "kvferry/detail/check.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::transport::tcp {
namespace {

/// A receiver credits no more than this at once.
constexpr std::size_t kMostEarlyDeclines = 4096;

}  // namespace

ChunkHeader ChunkHeader::of(std::uint64_t tag, Bytes bytes) {
  KVFERRY_CHECK(bytes <= UINT32_MAX);
  ChunkHeader header{tag, static_cast<std::uint32_t>(bytes)};
  header.crc = crc32Of({reinterpret_cast<char const*>(&header), offsetof(ChunkHeader, crc)});
  return header;
}

void ChunkReader::post(std::uint64_t tag, WireBuffer const& buffer, WireCompletion& done) {
  bool const isInOrder = !lastPosted_ || tag > *lastPosted_;
  lastPosted_ = tag;
  if (earlyDeclines_.erase(tag) != 0) {
    completions_.succeed(done, 0);
  } else {
    posted_.push_back({tag, buffer, &done});
  }
  KVFERRY_CHECK(isInOrder);
  match();
}

std::array<std::span<std::byte>, 2> ChunkReader::space() {
  auto const rest = filling_ ? std::span(filling_->buffer.data + arrived_, size_ - arrived_) : std::span<std::byte>();
  return {rest, std::as_writable_bytes(std::span(&header_, 1)).subspan(headerBytes_)};
}

void ChunkReader::received(std::size_t count) {
  if (filling_) {
    auto const part = std::min<Bytes>(count, size_ - arrived_);
    arrived_ += part;
    count -= part;
    if (arrived_ != size_) return;
    completions_.succeed(*filling_->done, size_);
    filling_.reset();
  }
  headerBytes_ += count;
  KVFERRY_CHECK(headerBytes_ <= sizeof header_);
  match();
}

void ChunkReader::match() {
  if (headerBytes_ != sizeof header_) return;
  auto const [tag, bytes, crc] = header_;
  if (crc != ChunkHeader::of(tag, bytes).crc) fail(ErrorCode::Corrupt, "a chunk's header was damaged on its way");

  auto const receive = std::ranges::find(posted_, tag, &Receive::tag);
  if (receive == posted_.end()) {
    if ((lastPosted_ && tag <= *lastPosted_) || earlyDeclines_.contains(tag)) {
      fail(ErrorCode::Corrupt, "chunk {} came twice, or on the wrong connection", tag);
    }
    if (bytes != 0) return;
    if (earlyDeclines_.size() == kMostEarlyDeclines) fail(ErrorCode::Protocol, "the peer declines chunks unasked");
    earlyDeclines_.insert(tag);
  } else if (bytes > receive->buffer.capacity) {
    fail(ErrorCode::Protocol, "the peer sent {} bytes for a slot of {}", bytes, receive->buffer.capacity);
  } else if (bytes == 0) {
    completions_.succeed(*receive->done, 0);
    posted_.erase(receive);
  } else {
    filling_ = *receive;
    posted_.erase(receive);
    size_ = bytes;
    arrived_ = 0;
  }
  headerBytes_ = 0;
}

void ChunkReader::failReceives(Error const& error) {
  if (filling_) completions_.fail(*std::exchange(filling_, std::nullopt)->done, error);
  for (; !posted_.empty(); posted_.pop_front()) completions_.fail(*posted_.front().done, error);
}

}  // namespace kvferry::detail::transport::tcp
