#pragma once

// Chunks on a data connection. Each is a header of 16 bytes and then its own bytes.

#include <array>
#include <cstdint>
#include <deque>
#include <optional>
#include <set>
#include <span>

#include "channel/completions.hpp"

namespace kvferry::detail::transport::tcp {

struct ChunkHeader {
  std::uint64_t tag = 0;
  std::uint32_t bytes = 0;
  std::uint32_t crc = 0;  ///< CRC-32 of the two above, so that a damaged length cannot pass for another chunk's.

  static ChunkHeader of(std::uint64_t tag, Bytes bytes);
};

static_assert(sizeof(ChunkHeader) == 16, "it travels as it lies in memory");

/// Takes one connection's bytes straight into the slots of their receives, without I/O and with no buffer of its own.
/// What it throws, Corrupt or Protocol, ends the connection.
class ChunkReader {
 public:
  explicit ChunkReader(Completions& completions) : completions_(completions) {}

  /// It has taken the receive even if it throws.
  void post(std::uint64_t tag, WireBuffer const& buffer, WireCompletion& done);

  /// Where the next bytes go: the rest of a chunk, and then a header. Both are empty while a chunk awaits its receive.
  std::array<std::span<std::byte>, 2> space();

  /// The chunk that the first part of space() is for, if any.
  struct Filling {
    WireCompletion* done = nullptr;
    Bytes size = 0;
    Bytes arrived = 0;
    bool servesGpu = false;
  };
  Filling filling() const {
    return filling_ ? Filling{filling_->done, size_, arrived_, filling_->buffer.servesGpu} : Filling{};
  }

  void received(std::size_t count);

  void failReceives(Error const& error);

 private:
  struct Receive {
    std::uint64_t tag = 0;
    WireBuffer buffer;
    WireCompletion* done = nullptr;
  };

  /// Finds the receive of a header that is whole.
  void match();

  Completions& completions_;
  std::deque<Receive> posted_;
  std::optional<std::uint64_t> lastPosted_;
  std::set<std::uint64_t> earlyDeclines_;  ///< They need no slot, and so hold up nothing.

  ChunkHeader header_;
  std::size_t headerBytes_ = 0;
  std::optional<Receive> filling_;
  Bytes size_ = 0;
  Bytes arrived_ = 0;
};

}  // namespace kvferry::detail::transport::tcp
