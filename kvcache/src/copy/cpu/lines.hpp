#pragma once

#include <array>
#include <cstddef>
#include <cstring>

#include "copy/checksum.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

/// What the CPU copy does to whole cache lines, once for each instruction set. No vector crosses these functions'
/// boundaries, so that code compiled for any x86-64 can call them.
namespace kvferry::detail::kvcache {

inline constexpr std::size_t kLine = 64;

/// Partial checksums, which add up to the whole.
struct alignas(kLine) Sums {
  std::array<std::uint64_t, 8> lanes{};
  std::uint64_t rest = 0;
};

/// Adds the terms of a cell's bytes from `offset`, a multiple of 8, up to `size`.
inline void hashWords(Sums& sums, std::byte const* cell, std::size_t offset, std::size_t size, checksum::CellKey key) {
  auto const termAt = [&](std::uint64_t pair) {
    return checksum::term(key, static_cast<std::uint32_t>(offset / 4), static_cast<std::uint32_t>(pair),
                          static_cast<std::uint32_t>(pair >> 32U));
  };
  std::uint64_t sum = 0;
  for (; offset + 8 <= size; offset += 8) {
    std::uint64_t pair = 0;
    std::memcpy(&pair, cell + offset, 8);
    sum += termAt(pair);
  }
  if (offset < size) {
    std::uint64_t pair = 0;
    for (std::size_t i = size; i > offset; --i) pair = pair << 8U | std::to_integer<std::uint64_t>(cell[i - 1]);
    sum += termAt(pair);
  }
  sums.rest += sum;
}

struct PortableLines {
  static void copy(std::byte* to, std::byte const* from) { std::memcpy(to, from, kLine); }

  /// Stores around the cache, to an aligned line. Other threads may not see it until fence().
  static void stream(std::byte* to, std::byte const* from) { copy(to, from); }
  static void fence() {}

  /// Adds the terms of a cell's first `size` bytes, a multiple of kLine.
  static void hash(Sums& sums, std::byte const* cell, std::size_t size, checksum::CellKey key) {
    hashWords(sums, cell, 0, size, key);
  }
};

#ifdef __x86_64__

struct Avx2Lines {
  [[gnu::target("avx2")]] static void copy(std::byte* to, std::byte const* from) {
    __m256i const low = _mm256_loadu_si256(reinterpret_cast<__m256i const*>(from));
    __m256i const high = _mm256_loadu_si256(reinterpret_cast<__m256i const*>(from + 32));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), low);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + 32), high);
  }

  [[gnu::target("avx2")]] static void stream(std::byte* to, std::byte const* from) {
    __m256i const low = _mm256_loadu_si256(reinterpret_cast<__m256i const*>(from));
    __m256i const high = _mm256_loadu_si256(reinterpret_cast<__m256i const*>(from + 32));
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), low);
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + 32), high);
  }

  static void fence() { _mm_sfence(); }

  [[gnu::target("avx2")]] static void hash(Sums& sums, std::byte const* cell, std::size_t size, checksum::CellKey key) {
    using Words [[gnu::vector_size(32)]] = std::uint32_t;
    Words keys = key.first + Words{0, 1, 2, 3, 4, 5, 6, 7} * key.step;
    auto* const lanes = reinterpret_cast<__m256i*>(sums.lanes.data());
    __m256i sum = _mm256_load_si256(lanes);
#pragma GCC unroll 2
    for (std::size_t offset = 0; offset < size; offset += sizeof(Words), keys += 8 * key.step) {
      __m256i const x = _mm256_loadu_si256(reinterpret_cast<__m256i const*>(cell + offset)) ^
                        reinterpret_cast<__m256i>(keys ^ (keys >> checksum::kFold));
      sum = _mm256_add_epi64(sum, _mm256_mul_epu32(x, _mm256_shuffle_epi32(x, 0xB1)));
    }
    _mm256_store_si256(lanes, sum);
  }
};

struct Avx512Lines {
  [[gnu::target("avx512f")]] static void copy(std::byte* to, std::byte const* from) {
    _mm512_storeu_si512(to, _mm512_loadu_si512(from));
  }

  [[gnu::target("avx512f")]] static void stream(std::byte* to, std::byte const* from) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to), _mm512_loadu_si512(from));
  }

  static void fence() { _mm_sfence(); }

  [[gnu::target("avx512f")]] static void hash(Sums& sums, std::byte const* cell, std::size_t size,
                                              checksum::CellKey key) {
    using Words [[gnu::vector_size(64)]] = std::uint32_t;
    Words keys = key.first + Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * key.step;
    __m512i sum = _mm512_load_si512(sums.lanes.data());
    for (std::size_t offset = 0; offset < size; offset += sizeof(Words), keys += 16 * key.step) {
      __m512i const x = _mm512_loadu_si512(cell + offset) ^ reinterpret_cast<__m512i>(keys ^ (keys >> checksum::kFold));
      sum = _mm512_add_epi64(sum, _mm512_mul_epu32(x, _mm512_shuffle_epi32(x, _MM_PERM_CDAB)));
    }
    _mm512_store_si512(sums.lanes.data(), sum);
  }
};

#endif

}  // namespace kvferry::detail::kvcache
