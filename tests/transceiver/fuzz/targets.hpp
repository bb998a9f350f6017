#pragma once

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace kvferry::fuzz {

struct Target {
  std::string_view name;

  /// Returns whether the input was accepted. Throws or crashes only for a bug.
  bool (*run)(std::string_view input);

  /// Inputs that are accepted.
  std::vector<std::string> (*seeds)();
};

std::span<Target const> targets();

/// A Machine with an offer and a fetch, fed frames and other events on both its connections.
bool runMachine(std::string_view input);
std::vector<std::string> machineSeeds();

/// The reader of a TCP data connection, fed receives, headers and raw bytes.
bool runFraming(std::string_view input);
std::vector<std::string> framingSeeds();

/// The decoder of compressed chunks, and then the encoder on what that wrote.
bool runChunk(std::string_view input);
std::vector<std::string> chunkSeeds();

inline void require(bool holds, char const* what) {
  if (!holds) throw std::logic_error(what);
}

inline std::span<std::uint8_t const> bytesOf(std::string_view text) {
  return {reinterpret_cast<std::uint8_t const*>(text.data()), text.size()};
}

inline std::string textOf(std::vector<std::uint8_t> const& bytes) { return {bytes.begin(), bytes.end()}; }

}  // namespace kvferry::fuzz
