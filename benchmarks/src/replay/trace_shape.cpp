#include "replay/trace_shape.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "kvferry/detail/fail.hpp"
#include "replay/trace_text.hpp"

namespace kvferry::benchmarks {
namespace {

struct PublishedShape {
  TraceSyntax syntax;
  TraceShape shape;
  std::string mark;  ///< A column that tells it from a later one with the same names.
};

std::vector<PublishedShape> const& publishedShapes() {
  using namespace std::chrono_literals;
  using enum TraceSyntax;
  static std::vector<PublishedShape> const shapes{
      {Csv, {"Azure", "ContextTokens", "TIMESTAMP", 1s}},
      {Csv, {"BurstGPT", "Request tokens", "Timestamp", 1s}},
      {Csv, {"Vidur", "num_prefill_tokens", "arrived_at", 1s}},
      {Csv, {"Splitwise", "prompt_size", "arrival_timestamp", 1s}},
      {JsonLines, {"Bailian", "input_length", "timestamp", 1s, "hash_ids", 16}, "parent_chat_id"},
      // With only some of Bailian's keys, it may have Bailian's seconds or Mooncake's milliseconds.
      {JsonLines, {"Mooncake", "input_length", "timestamp", std::nullopt, "hash_ids", 512}, "chat_id"},
      {JsonLines, {"Mooncake", "input_length", "timestamp", 1ms, "hash_ids", 512}},
      {JsonLines, {"LLMServingSim", "input_toks", "arrival_time_ns", 1ns}},
  };
  return shapes;
}

TraceShape recogniseShape(TraceRows const& rows) {
  for (bool const converted : {false, true}) {
    for (auto const& [syntax, published, mark] : publishedShapes()) {
      if (converted == (syntax == rows.syntax())) continue;
      if (!rows.has(published.tokens) || (!mark.empty() && !rows.has(mark))) continue;
      auto shape = published;
      // Whatever changed the syntax may have changed the unit: pandas writes dates to JSON as milliseconds.
      if (converted) shape.timeUnit.reset();
      return shape;
    }
  }
  return {.name = "other", .time = "timestamp", .hashes = "hash_ids"};
}

}  // namespace

std::vector<std::string> tokenColumns(TraceOptions const& options) {
  if (options.columns.tokens) return {*options.columns.tokens};
  std::vector<std::string> names;
  for (auto const& published : publishedShapes()) {
    if (std::ranges::count(names, published.shape.tokens) == 0) names.push_back(published.shape.tokens);
  }
  return names;
}

TraceShape shapeOf(TraceRows const& rows, TraceOptions const& options) {
  auto const present = detail::printable(fmt::format("'{}'", fmt::join(rows.columns(), "', '")), 400);
  auto const useNamed = [&](std::optional<std::string> const& named, std::string& column) {
    if (!named) return;
    if (!named->empty() && !rows.has(*named)) {
      refuseLine("--columns names '{}', but the columns are {}", detail::printable(*named), present);
    }
    column = *named;
  };

  auto shape = recogniseShape(rows);
  if (options.columns.time && *options.columns.time != shape.time) shape.timeUnit.reset();
  useNamed(options.columns.tokens, shape.tokens);
  useNamed(options.columns.time, shape.time);
  useNamed(options.columns.hashes, shape.hashes);
  if (options.timeUnit) shape.timeUnit = options.timeUnit;
  shape.hashTokens = options.hashTokens.value_or(shape.hashTokens);
  if (!options.needsHashes) shape.hashes.clear();

  if (shape.tokens.empty()) {
    refuseLine("none of {} is known to be a prompt's length. Name that with --columns tokens=NAME", present);
  }
  if (options.needsTimes && (shape.time.empty() || !rows.has(shape.time))) {
    refuseLine(
        "keeping the trace's pace needs times, and none of {} is known to be one. Name it with --columns "
        "time=NAME",
        present);
  }
  return shape;
}

}  // namespace kvferry::benchmarks
