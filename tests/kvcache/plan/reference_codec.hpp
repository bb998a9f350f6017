#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace kvferry::test {

/// Decodes a chunk one bit at a time, from docs/protocol.md alone. It throws for padding that is not zero, and for a
/// byte that no tile or two tiles use.
class ReferenceDecoder {
 public:
  /// One layer of one box. A format that the codec does not know passes through.
  struct Row {
    std::string format;
    std::size_t bytes = 0;
  };

  static std::vector<std::byte> decode(std::span<std::byte const> chunk, std::vector<Row> const& rows) {
    ReferenceDecoder in(chunk);
    std::size_t entry = 0;
    std::size_t tiles = 0;
    for (auto const& row : rows) (isTiled(row) ? tiles : entry) += isTiled(row) ? (row.bytes + 2047) / 2048 : row.bytes;
    std::size_t const first = in.pad(entry + 4 * tiles);
    std::vector<std::byte> cells;
    std::size_t plain = 0;
    for (auto const& row : rows) {
      if (!isTiled(row)) plain = in.copy(plain, row.bytes, cells);
      for (std::size_t at = 0; isTiled(row) && at < row.bytes; at += 2048, entry += 4) {
        auto const offset =
            first + 16 * (in.take(entry) + 256 * in.take(entry + 1) + std::size_t{65536} * in.take(entry + 2));
        if (auto const base = in.take(entry + 3); base == 255) {
          in.copy(offset, std::min<std::size_t>(2048, row.bytes - at), cells);
        } else {
          in.decodeTile(offset, base, row.format, cells);
        }
      }
    }
    if (in.taken_ != std::vector(chunk.size(), true)) throw std::runtime_error("a byte belongs to no tile");
    return cells;
  }

 private:
  explicit ReferenceDecoder(std::span<std::byte const> chunk) : chunk_(chunk), taken_(chunk.size()) {}

  static bool isTiled(Row const& row) { return row.format == "bf16" || row.format == "fp32" || row.format == "fp8"; }

  unsigned take(std::size_t at) {
    if (taken_.at(at)) throw std::runtime_error("a byte belongs to two tiles");
    taken_[at] = true;
    return std::to_integer<unsigned>(chunk_[at]);
  }

  std::size_t pad(std::size_t at) {
    for (; at % 16 != 0; ++at) {
      if (take(at) != 0) throw std::runtime_error("padding is not zero");
    }
    return at;
  }

  std::size_t copy(std::size_t at, std::size_t bytes, std::vector<std::byte>& cells) {
    for (std::size_t i = 0; i < bytes; ++i) cells.push_back(static_cast<std::byte>(take(at++)));
    return at;
  }

  void decodeTile(std::size_t at, unsigned base, std::string const& format, std::vector<std::byte>& cells) {
    std::size_t const count = format == "fp32" ? 512 : format == "bf16" ? 1024 : 2048;
    std::vector<unsigned> rest(format == "fp32" ? 1536 : 1024);
    for (auto& byte : rest) byte = take(at++);
    std::vector<unsigned> symbols(count);
    for (std::size_t plane = 0; plane < count / 512 * 3; ++plane) {
      for (std::size_t byte = 0; byte < 64; ++byte) {
        auto const bits = take(at++);
        for (unsigned bit = 0; bit < 8; ++bit)
          symbols[plane / 3 * 512 + byte * 8 + bit] |= (bits >> bit & 1U) << plane % 3;
      }
    }
    for (auto& symbol : symbols) symbol = symbol == 7 ? take(at++) : (symbol + base) % 256;
    pad(at);

    auto const bf16 = [&](std::size_t n) { return (rest[n] & 128U) << 8U | symbols[n] << 7U | (rest[n] & 127U); };
    auto const put = [&](unsigned value, unsigned bytes) {
      for (unsigned i = 0; i < bytes; ++i) cells.push_back(static_cast<std::byte>(value >> (8 * i)));
    };
    for (std::size_t strip = 0; strip < 4; ++strip) {
      for (std::size_t i = 0; i < count / 4; ++i) {
        if (format == "bf16") {
          put(bf16(strip / 2 * 512 + 2 * i + strip % 2), 2);
        } else if (format == "fp32") {
          auto const low = 512 + strip / 2 * 512 + 4 * i + strip % 2 * 2;
          put(bf16(4 * i + strip % 2 * 2 + strip / 2) << 16U | rest[low + 1] << 8U | rest[low], 4);
        } else {
          auto const half = rest[strip / 2 * 512 + i] >> (strip % 2 * 4);
          put((half & 8U) << 4U | symbols[strip * 512 + i] % 16 << 3U | (half & 7U), 1);
        }
      }
    }
  }

  std::span<std::byte const> chunk_;
  std::vector<bool> taken_;
};

}  // namespace kvferry::test
