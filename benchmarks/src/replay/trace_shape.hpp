#pragma once

#include <optional>
#include <string>
#include <vector>

#include "replay/trace_options.hpp"
#include "replay/trace_rows.hpp"

namespace kvferry::benchmarks {

/// Where a trace has what replay uses. A column that it lacks has an empty name.
struct TraceShape {
  std::string name;
  std::string tokens;
  std::string time;
  std::optional<Duration> timeUnit;  ///< Of times that are numbers. Nothing if the trace does not settle it.
  std::string hashes;
  Tokens hashTokens = 512;
};

/// The names by which a header is known.
std::vector<std::string> tokenColumns(TraceOptions const& options);

/// The published shape that `rows`, which is on its first row, has, with what `options` says in place of its own.
/// Throws BadTraceLine if a column that is needed is missing.
TraceShape shapeOf(TraceRows const& rows, TraceOptions const& options);

}  // namespace kvferry::benchmarks
