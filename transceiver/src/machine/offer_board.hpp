#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "kvferry/units.hpp"

/// A sender posts its ready offers in memory that receivers on its host map beside its pool. A posting has an epoch,
/// which the sender clears before it hands the blocks back. So a receiver that finds the same epoch before and after
/// its copy has read the right bytes, with no round trip for a grant or a confirmation.
namespace kvferry::detail::transceiver {

/// Which posting of which slot. No epoch is used twice.
struct BoardPlace {
  std::uint32_t slot = 0;
  std::uint64_t epoch = 0;
};

/// The sender's end. For one thread at a time.
class OfferBoard {
 public:
  struct Withdraw {
    void operator()(BoardPlace* place) const;
    OfferBoard* board;
  };

  /// Withdraws the posting when it is destroyed, which must be before the board is.
  using Posted = std::unique_ptr<BoardPlace, Withdraw>;

  static Bytes bytesFor(std::uint32_t slots, Bytes recordBytes);

  /// `memory` is zeroed, and aligned to 8 bytes.
  OfferBoard(std::span<std::byte> memory, std::uint32_t slots);

  bool isFull() const { return free_.empty(); }

  /// Null if the board is full or the record too long.
  Posted post(std::string_view id, std::span<std::uint8_t const> record);

 private:
  std::span<std::byte> memory_;
  std::vector<std::uint32_t> free_;  ///< Taken from the back, so that few pages are ever touched.
  std::uint64_t lastEpoch_ = 0;
};

/// A receiver's end. It trusts nothing in the memory.
class BoardView {
 public:
  BoardView() = default;
  explicit BoardView(std::span<std::byte const> memory) : memory_(memory) {}

  /// Copies the record that was posted under `id`, or under another id of the same hash.
  std::optional<BoardPlace> read(std::string_view id, std::vector<std::uint8_t>& record) const;

  /// Whether that posting has stood until now, and so through every read that this thread has seen finish.
  bool stillHas(BoardPlace place) const;

 private:
  std::span<std::byte const> memory_;
};

}  // namespace kvferry::detail::transceiver
