#include <algorithm>
#include <unordered_map>
#include <utility>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/plan.hpp"
#include "kvferry/detail/rounding.hpp"
#include "replay/trace_shape.hpp"
#include "replay/trace_text.hpp"
#include "replay/workload.hpp"

namespace kvferry::benchmarks {
namespace {

using detail::printable;

/// Turns rows into requests, whose `arrival` is on the trace's own clock.
class RequestReader {
 public:
  RequestReader(TraceRows const& rows, TraceOptions const& options)
      : rows_(rows), shape_(shapeOf(rows, options)), needsTimes_(options.needsTimes) {}

  /// The current row's. Nothing if its prompt is empty.
  std::optional<TraceRequest> read() {
    auto const tokens = readTokens();
    if (tokens == 0) return std::nullopt;
    if (!needsTimes_) checkIsRequest();
    return TraceRequest{.arrival = needsTimes_ ? readTime() : Duration{}, .tokens = tokens, .runs = readRuns(tokens)};
  }

  TraceShape const& shape() const { return shape_; }

  /// The unit that times were read in, if any was.
  std::optional<Duration> timeUnit() const { return hasDates_ == false ? shape_.timeUnit : std::nullopt; }

 private:
  [[noreturn]] static void refuseValue(std::string const& column, std::string const& text, std::string_view reason) {
    refuseLine("{} is '{}', {}", printable(column), printable(text, 40), reason);
  }

  Tokens readTokens() const {
    auto const text = rows_.text(shape_.tokens);
    if (!text) refuseLine("it has no {}", printable(shape_.tokens));
    auto const count = parseCount(*text);
    if (!count || *count > detail::kMaxTokens) {
      refuseValue(shape_.tokens, *text,
                  fmt::format("but must be a whole number from 0 to {}, in plain digits", detail::kMaxTokens));
    }
    return *count;
  }

  /// Times that are not used may be spelled in any way. But a table's row with no time at all, such as its totals, must
  /// not be played as a request.
  void checkIsRequest() const {
    if (rows_.syntax() != TraceSyntax::Csv || shape_.time.empty()) return;
    auto const text = rows_.text(shape_.time);
    if (text && text->find_first_of("0123456789") == std::string::npos) {
      refuseValue(shape_.time, *text, "so the row may be no request. Remove it, or ignore times with --columns time=");
    }
  }

  Duration readTime() {
    auto const text = rows_.text(shape_.time);
    if (!text) refuseLine("it has no {}, which keeping the trace's pace needs", printable(shape_.time));
    auto const date = parseDate(*text);
    if (!date && !parseElapsed(*text, Duration(1))) {
      refuseValue(shape_.time, *text, "but must be a plain number, or like 2023-11-16 18:15:46.68");
    }
    if (hasDates_.value_or(date.has_value()) != date.has_value()) {
      refuseValue(shape_.time, *text, date ? "but earlier rows have numbers" : "but earlier rows have dates");
    }
    hasDates_ = date.has_value();
    if (date) return *date;

    if (!shape_.timeUnit) {
      refuseValue(shape_.time, *text, "and the trace does not say in what unit. Give --time-unit s, ms, us or ns");
    }
    auto const elapsed = parseElapsed(*text, *shape_.timeUnit);
    if (!elapsed) {
      refuseValue(shape_.time, *text,
                  fmt::format("which is too large a time in {}. Give its unit with --time-unit",
                              nameOfTimeUnit(*shape_.timeUnit)));
    }
    return *elapsed;
  }

  std::vector<TokenId> readRuns(Tokens tokens) {
    if (shape_.hashes.empty()) return {};
    auto ids = rows_.ids(shape_.hashes);
    if (ids.empty()) return {};
    auto const needed = detail::divideUp<Tokens>(tokens, shape_.hashTokens);
    if (ids.size() != needed && ids.size() != tokens / shape_.hashTokens) {
      refuseLine("it has {} {} for {} tokens, but needs {} if each stands for {} (see --hash-tokens)", ids.size(),
                 printable(shape_.hashes), tokens, needed, shape_.hashTokens);
    }
    std::vector<TokenId> runs;
    runs.reserve(needed);
    for (auto& id : ids) {
      auto const [entry, isNew] = numbers_.try_emplace(std::move(id), nextNumber_);
      nextNumber_ += isNew ? 1 : 0;
      runs.push_back(entry->second);
    }
    if (runs.size() < needed) runs.push_back(nextNumber_++);
    return runs;
  }

  TraceRows const& rows_;
  TraceShape shape_;
  bool needsTimes_;
  std::optional<bool> hasDates_;  ///< Nothing until a time has been read.
  std::unordered_map<std::string, TokenId> numbers_;
  TokenId nextNumber_ = 0;
};

std::unique_ptr<TraceRows> openRows(detail::LineReader& lines, TraceOptions const& options) {
  std::string line;
  if (!nextContentLine(lines, line)) return nullptr;
  auto const first = trimmed(line).front();
  if (first == '[') refuseLine("this is a JSON array, but a trace has one object on each line: try jq -c '.[]'");
  return first == '{' ? jsonRows(lines, std::move(line)) : csvRows(lines, std::move(line), tokenColumns(options));
}

Workload readRequests(detail::LineReader& lines, TraceOptions const& options) {
  auto const rows = openRows(lines, options);
  if (!rows || !rows->next()) return {};
  RequestReader reader(*rows, options);
  Workload workload{.runTokens = reader.shape().hashTokens, .traceInfo = {.shape = reader.shape().name}};
  do {
    if (auto request = reader.read()) {
      workload.requests.push_back(std::move(*request));
    } else {
      ++workload.traceInfo.skipped;
    }
  } while (workload.requests.size() < options.limit && rows->next());
  workload.traceInfo.timeUnit = reader.timeUnit();
  if (workload.hasPrefixes()) workload.traceInfo.hashTokens = workload.runTokens;
  return workload;
}

}  // namespace

Workload readTrace(std::string const& file, TraceOptions const& options) {
  Workload workload;
  try {
    // Columns that are not used may be in any 8-bit encoding.
    detail::LineReader lines(file == "-" ? "/dev/stdin" : file, kLongestTraceRow, detail::StrayBytes::Keep);
    try {
      workload = readRequests(lines, options);
    } catch (BadTraceLine const& fault) {
      detail::fail(ErrorCode::InvalidArgument, "{}, line {}: {}", printable(file), fault.line.value_or(lines.number()),
                   fault.what());
    }
  } catch (Error const& error) {
    // A trace that cannot be opened is bad input too.
    throw Error(ErrorCode::InvalidArgument, error.what());
  }
  if (workload.requests.empty()) {
    detail::fail(ErrorCode::InvalidArgument, "{} has no requests{}", printable(file),
                 workload.traceInfo.skipped == 0 ? "" : " but empty ones");
  }
  if (options.needsTimes) std::ranges::stable_sort(workload.requests, {}, &TraceRequest::arrival);
  auto const origin = workload.requests.front().arrival;
  for (auto& request : workload.requests) request.arrival -= origin;
  return workload;
}

}  // namespace kvferry::benchmarks
