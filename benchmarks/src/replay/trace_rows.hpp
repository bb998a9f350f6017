#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kvferry/detail/text_file.hpp"

namespace kvferry::benchmarks {

enum class TraceSyntax { Csv, JsonLines };

/// The rows of a trace, whatever its syntax. Only the columns that are asked for are looked into.
/// Every call may throw BadTraceLine.
class TraceRows {
 public:
  virtual ~TraceRows() = default;

  virtual TraceSyntax syntax() const = 0;

  /// Moves to the first row, and then to each later one. False at the end.
  virtual bool next() = 0;

  /// Whether the header has this column, or in JSON the current row.
  virtual bool has(std::string const& column) const = 0;

  /// Nothing if the current row has no such column, or null in it.
  virtual std::optional<std::string> text(std::string const& column) const = 0;

  /// The ids of a JSON list, each as text. Empty if the current row has none.
  virtual std::vector<std::string> ids(std::string const& column) const = 0;

  /// For messages.
  virtual std::vector<std::string> columns() const = 0;
};

/// `first` is the line that was read last. The header is the first line that has one of `keyColumns`, and names match
/// whatever their case and punctuation. If the first of `keyColumns` is a number, there is no header, and the columns
/// are called 1, 2 and so on.
std::unique_ptr<TraceRows> csvRows(detail::LineReader& lines, std::string first,
                                   std::vector<std::string> const& keyColumns);

/// `first` is the line that was read last. "usage.tokens" names a key of a nested object.
std::unique_ptr<TraceRows> jsonRows(detail::LineReader& lines, std::string first);

/// The ids of a cell such as "[4, 5]". Throws BadTraceLine.
std::vector<std::string> idsInCell(std::string const& column, std::string const& cell);

}  // namespace kvferry::benchmarks
