#pragma once

#include <array>
#include <cstdint>

namespace kvferry::detail {

/// The first bytes of a data connection, and the only ones that its dialler sends. They arrive at the control port.
struct DataPreface {
  /// Chosen at random by the channel's sending end, and good for one connection on each lane.
  using Token = std::array<std::uint64_t, 2>;

  static constexpr std::array<std::uint8_t, 8> kMagic{0x89, 'K', 'V', 'F', 'D', 'A', 'T', 'A'};

  std::array<std::uint8_t, 8> magic = kMagic;
  Token token{};
  std::uint64_t lane = 0;
};

static_assert(sizeof(DataPreface) == 32, "it travels as it lies in memory");

}  // namespace kvferry::detail
