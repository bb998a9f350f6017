#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace kvferry {

using Bytes = std::uint64_t;
using Tokens = std::uint64_t;
using Duration = std::chrono::nanoseconds;
using Clock = std::chrono::steady_clock;
using TimePoint = Clock::time_point;

inline namespace literals {
constexpr Bytes operator""_KiB(unsigned long long n) { return n << 10U; }
constexpr Bytes operator""_MiB(unsigned long long n) { return n << 20U; }
constexpr Bytes operator""_GiB(unsigned long long n) { return n << 30U; }
}  // namespace literals

/// Reads "4096", "512MiB", "1.5 GB" or "64m". KB, MB, GB and TB are powers of 1000; KiB, Ki and a bare K (and so on)
/// are powers of 1024. Case does not matter. Throws InvalidArgument.
Bytes parseBytes(std::string_view text);

/// Reads "250ms", "30s", "1.5 min" or "2h". A bare number is in seconds. Throws InvalidArgument.
Duration parseDuration(std::string_view text);

/// "1.5 GiB"
std::string formatBytes(Bytes bytes);

/// "250 ms"
std::string formatDuration(Duration duration);

}  // namespace kvferry
