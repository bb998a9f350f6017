#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace kvferry::detail::transport {

/// Brings bytes into this core's cache. Reading in several places at once keeps more of memory's answers on their way
/// than the kernel's copy does.
inline void prefetch(std::span<std::byte const> bytes) {
  constexpr std::size_t kPlaces = 4;
  auto const stride = bytes.size() / kPlaces;
  for (std::size_t at = 0; at < stride; at += 64) {
    for (std::size_t place = 0; place < kPlaces; ++place) __builtin_prefetch(&bytes[place * stride + at], 0, 2);
  }
}

/// A memcpy for bytes that no CPU will read next. It does not first fetch the lines that it overwrites.
inline void copyUncached(std::byte* to, std::byte const* from, std::size_t size) {
  std::size_t done = 0;
#if defined(__SSE2__)
  constexpr std::size_t kLine = 64;
  done = std::min(size, -reinterpret_cast<std::uintptr_t>(to) % kLine);
  std::memcpy(to, from, done);
  for (; size - done >= kLine; done += kLine) {
    auto* const line = reinterpret_cast<__m128i*>(to + done);
    auto const* const source = reinterpret_cast<__m128i const*>(from + done);
    _mm_stream_si128(line, _mm_loadu_si128(source));
    _mm_stream_si128(line + 1, _mm_loadu_si128(source + 1));
    _mm_stream_si128(line + 2, _mm_loadu_si128(source + 2));
    _mm_stream_si128(line + 3, _mm_loadu_si128(source + 3));
  }
  _mm_sfence();
#endif
  std::memcpy(to + done, from + done, size - done);
}

}  // namespace kvferry::detail::transport
