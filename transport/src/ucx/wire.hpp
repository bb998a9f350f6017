#pragma once

#include <bit>
#include <cstdint>

namespace kvferry::detail::transport::ucx {

static_assert(std::endian::native == std::endian::little, "headers travel as they lie in memory");

/// The one active-message id that kvferry uses.
constexpr unsigned kMessageId = 0;

enum class MessageKind : std::uint64_t {
  Probe,  ///< Shows that a lane works, and warms its buffers.
  Piece,  ///< Part of a chunk, sent eagerly, or all of it, by rendezvous.
  Seal,   ///< Follows a rendezvous: the sender's slot held the chunk until it had been read.
};

struct MessageHeader {
  std::uint64_t key = 0;  ///< Chosen at random by the channel's receiving end.
  MessageKind kind = MessageKind::Piece;
  std::uint64_t tag = 0;
  std::uint64_t chunkBytes = 0;
  std::uint64_t offset = 0;
};

}  // namespace kvferry::detail::transport::ucx
