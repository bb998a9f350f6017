#pragma once

#include "codec/format.hpp"

/// Splits a tile's strips into symbols and the rest, and joins them again, 32 bits at one place of each strip at a
/// time. The kernel runs this for each thread's words, and the CPU's compiler turns a loop of it into vector code.
namespace kvferry::detail::kvcache::codec {

template <Values kValues>
struct SplitWords {
  std::uint32_t symbols[TileShape<kValues>::kSymbolStrips];
  std::uint32_t rest[TileShape<kValues>::kRestStrips];
};

struct StripWords {
  std::uint32_t of[4];
};

struct WordPair {
  std::uint32_t first;
  std::uint32_t second;
};

/// Gives the symbols and the rest, with `a` in the even bytes and `b` in the odd ones.
KVFERRY_HOST_DEVICE WordPair splitBf16(std::uint32_t a, std::uint32_t b) {
  return {(a >> 7U & 0x00FF00FFU) | (b << 1U & 0xFF00FF00U),
          (a & 0x007F007FU) | (a >> 8U & 0x00800080U) | (b << 8U & 0x7F007F00U) | (b & 0x80008000U)};
}

KVFERRY_HOST_DEVICE WordPair joinBf16(std::uint32_t symbols, std::uint32_t rest) {
  return {(symbols << 7U & 0x7F807F80U) | (rest & 0x007F007FU) | (rest << 8U & 0x80008000U),
          (symbols >> 1U & 0x7F807F80U) | (rest >> 8U & 0x007F007FU) | (rest & 0x80008000U)};
}

/// Gives the low halves of both, and their high halves. It is its own inverse.
KVFERRY_HOST_DEVICE WordPair swapHalves(std::uint32_t a, std::uint32_t b) {
  return {(a & 0xFFFFU) | b << 16U, a >> 16U | (b & 0xFFFF0000U)};
}

KVFERRY_HOST_DEVICE std::uint32_t symbolsOfFp8(std::uint32_t values) { return values >> 3U & 0x0F0F0F0FU; }

KVFERRY_HOST_DEVICE std::uint32_t restOfFp8(std::uint32_t a, std::uint32_t b) {
  return (a & 0x07070707U) | (a >> 4U & 0x08080808U) | (b << 4U & 0x70707070U) | (b & 0x80808080U);
}

/// From the low half of each byte of both.
KVFERRY_HOST_DEVICE std::uint32_t joinFp8(std::uint32_t symbols, std::uint32_t rest) {
  return (symbols << 3U & 0x78787878U) | (rest & 0x07070707U) | (rest << 4U & 0x80808080U);
}

template <Values kValues>
KVFERRY_HOST_DEVICE SplitWords<kValues> split(StripWords const& words) {
  auto const& w = words.of;
  if constexpr (kValues == Values::Bf16) {
    auto const low = splitBf16(w[0], w[1]);
    auto const high = splitBf16(w[2], w[3]);
    return {{low.first, high.first}, {low.second, high.second}};
  } else if constexpr (kValues == Values::Fp32) {
    auto const low = swapHalves(w[0], w[1]);
    auto const high = swapHalves(w[2], w[3]);
    auto const top = splitBf16(low.second, high.second);
    return {{top.first}, {top.second, low.first, high.first}};
  } else {
    return {{symbolsOfFp8(w[0]), symbolsOfFp8(w[1]), symbolsOfFp8(w[2]), symbolsOfFp8(w[3])},
            {restOfFp8(w[0], w[1]), restOfFp8(w[2], w[3])}};
  }
}

template <Values kValues>
KVFERRY_HOST_DEVICE StripWords join(SplitWords<kValues> const& words) {
  auto const& symbols = words.symbols;
  auto const& rest = words.rest;
  if constexpr (kValues == Values::Bf16) {
    auto const low = joinBf16(symbols[0], rest[0]);
    auto const high = joinBf16(symbols[1], rest[1]);
    return {{low.first, low.second, high.first, high.second}};
  } else if constexpr (kValues == Values::Fp32) {
    auto const top = joinBf16(symbols[0], rest[0]);
    auto const low = swapHalves(rest[1], top.first);
    auto const high = swapHalves(rest[2], top.second);
    return {{low.first, low.second, high.first, high.second}};
  } else {
    return {{joinFp8(symbols[0], rest[0]), joinFp8(symbols[1], rest[0] >> 4U), joinFp8(symbols[2], rest[1]),
             joinFp8(symbols[3], rest[1] >> 4U)}};
  }
}

}  // namespace kvferry::detail::kvcache::codec
