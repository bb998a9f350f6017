#pragma once

#include <cstddef>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

#include "kvferry/units.hpp"

namespace kvferry::benchmarks {

/// The columns that the user names. An empty name says that there is no such column.
struct TraceColumns {
  std::optional<std::string> tokens;
  std::optional<std::string> time;
  std::optional<std::string> hashes;

  /// "tokens=prompt_len,time=arrival". Throws InvalidArgument.
  static TraceColumns parse(std::string_view text);
};

/// "s", "ms", "us" or "ns". Throws InvalidArgument.
Duration parseTimeUnit(std::string_view text);
std::string nameOfTimeUnit(Duration unit);

/// Whatever is not given follows from the trace's shape.
struct TraceOptions {
  std::size_t limit = std::numeric_limits<std::size_t>::max();  ///< Of requests. Later rows are not looked at.
  TraceColumns columns;
  std::optional<Duration> timeUnit;
  std::optional<Tokens> hashTokens;  ///< What one hash id stands for.
  bool needsTimes = false;
  bool needsHashes = true;
};

}  // namespace kvferry::benchmarks
