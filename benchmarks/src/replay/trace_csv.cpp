#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <boost/spirit/home/x3.hpp>
#include <cctype>
#include <map>
#include <utility>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/text.hpp"
#include "replay/trace_rows.hpp"
#include "replay/trace_text.hpp"

namespace kvferry::benchmarks {
namespace {

constexpr std::array kCsvDelimiters{',', ';', '\t', '|'};
constexpr std::size_t kMostTitleLines = 1000;

struct CsvLine {
  std::vector<std::string> fields;
  bool wellFormed = false;
  bool endsInQuotes = false;  ///< The last field goes on in the next line.
};

/// By RFC 4180, but with spaces around a field dropped. A quote within a field that starts with none is just text.
CsvLine splitCsv(std::string const& text, char delimiter) {
  namespace x3 = boost::spirit::x3;
  CsvLine line;
  auto const add = [&](auto& context) {
    line.fields.push_back(trimmed({x3::_attr(context).begin(), x3::_attr(context).end()}));
  };
  auto const leaveOpen = [&](auto& /*context*/) { line.endsInQuotes = true; };
  auto const quoted = '"' >> x3::raw[*(x3::lit("\"\"") | ~x3::char_('"'))][add] >> ('"' | x3::eoi[leaveOpen]);
  auto const field = *x3::lit(' ') >> ((quoted >> *x3::lit(' ')) | x3::raw[*~x3::char_(delimiter)][add]);
  char const* next = text.data();
  line.wellFormed = x3::parse(next, next + text.size(), (field % delimiter) >> x3::eoi);
  return line;
}

/// "Context Tokens" and "context_tokens" are both "contexttokens".
std::string columnKey(std::string const& name) {
  auto key = detail::lowerCase(name);
  std::erase_if(key, [](unsigned char c) { return c < 0x80 && std::isalnum(c) == 0; });
  return key;
}

/// Spreadsheets add empty fields at the end.
void dropEmptyTail(std::vector<std::string>& fields, std::size_t keep) {
  while (fields.size() > keep && fields.back().empty()) fields.pop_back();
}

class CsvRows final : public TraceRows {
 public:
  CsvRows(detail::LineReader& lines, std::string first, std::vector<std::string> const& keyColumns)
      : lines_(lines), line_(std::move(first)) {
    if (detail::toNumber<unsigned>(keyColumns.front())) {
      numberColumns();
    } else {
      findHeader(keyColumns);
    }
  }

  TraceSyntax syntax() const override { return TraceSyntax::Csv; }

  bool next() override {
    do {
      if (!std::exchange(lineIsUnread_, false) && !nextContentLine(lines_, line_)) return false;
      readFields();
      dropEmptyTail(fields_, header_.size());
    } while (std::ranges::all_of(fields_, &std::string::empty) || repeatsHeader());
    if (fields_.size() != header_.size()) {
      refuseLine("the row has {} field{}, but the {} has {}: {}", fields_.size(), fields_.size() == 1 ? "" : "s",
                 hasHeader_ ? "header" : "first", header_.size(), detail::printable(line_, 80));
    }
    return true;
  }

  bool has(std::string const& column) const override { return indexOf(column).has_value(); }

  std::optional<std::string> text(std::string const& column) const override {
    auto const index = indexOf(column);
    return index ? std::optional(fields_.at(*index)) : std::nullopt;
  }

  std::vector<std::string> ids(std::string const& column) const override {
    return idsInCell(column, text(column).value_or(""));
  }

  std::vector<std::string> columns() const override { return header_; }

 private:
  void numberColumns() {
    for (char const delimiter : kCsvDelimiters) {
      auto const count = splitCsv(line_, delimiter).fields.size();
      if (count <= header_.size()) continue;
      delimiter_ = delimiter;
      while (header_.size() < count) header_.push_back(std::to_string(header_.size() + 1));
    }
    hasHeader_ = false;
    lineIsUnread_ = true;
  }

  void findHeader(std::vector<std::string> const& keyColumns) {
    auto const first = detail::printable(line_, 120);
    auto const firstNumber = lines_.number();
    for (std::size_t titles = 0; !takeAsHeader(keyColumns); ++titles) {
      if (titles < kMostTitleLines && nextContentLine(lines_, line_)) continue;
      throw BadTraceLine(
          fmt::format("it starts with '{}', which is neither a JSON object nor a header with {} '{}'. Say where the "
                      "prompts' lengths are with --columns tokens=NAME",
                      first, keyColumns.size() == 1 ? "the column" : "one of",
                      detail::printable(fmt::format("{}", fmt::join(keyColumns, "', '")))),
          firstNumber);
    }
  }

  bool takeAsHeader(std::vector<std::string> const& keyColumns) {
    for (char const delimiter : kCsvDelimiters) {
      delimiter_ = delimiter;
      header_ = splitCsv(line_, delimiter).fields;
      dropEmptyTail(header_, 0);
      indexes_.clear();
      if (std::ranges::any_of(keyColumns, [this](std::string const& column) { return has(column); })) return true;
    }
    return false;
  }

  /// Whether this row is the header again, as where files were joined.
  bool repeatsHeader() const { return hasHeader_ && std::ranges::equal(fields_, header_, {}, columnKey, columnKey); }

  void readFields() {
    auto const firstNumber = lines_.number();
    auto part = splitCsv(line_, delimiter_);
    fields_ = std::move(part.fields);
    Bytes size = line_.size();
    for (std::string more; part.endsInQuotes;) {
      if (size > kLongestTraceRow || !lines_.next(more)) {
        throw BadTraceLine("a quote is never closed: " + detail::printable(line_, 80), firstNumber);
      }
      size += more.size() + 1;
      part = splitCsv('"' + more, delimiter_);
      fields_.back() += ' ' + part.fields.front();
      fields_.insert(fields_.end(), part.fields.begin() + 1, part.fields.end());
    }
    if (!part.wellFormed) {
      throw BadTraceLine("text follows a field's closing quote: " + detail::printable(line_, 80), firstNumber);
    }
  }

  std::optional<std::size_t> indexOf(std::string const& column) const {
    if (auto const known = indexes_.find(column); known != indexes_.end()) return known->second;
    auto const key = columnKey(column);
    std::optional<std::size_t> found;
    for (std::size_t index = 0; index < header_.size(); ++index) {
      if (columnKey(header_[index]) != key) continue;
      if (found) refuseLine("the header has the column '{}' twice", detail::printable(column));
      found = index;
    }
    return indexes_[column] = found;
  }

  detail::LineReader& lines_;
  std::string line_;
  bool lineIsUnread_ = false;
  char delimiter_ = ',';
  bool hasHeader_ = true;
  std::vector<std::string> header_;
  mutable std::map<std::string, std::optional<std::size_t>> indexes_;  ///< Of the columns that were asked for.
  std::vector<std::string> fields_;
};

}  // namespace

std::unique_ptr<TraceRows> csvRows(detail::LineReader& lines, std::string first,
                                   std::vector<std::string> const& keyColumns) {
  return std::make_unique<CsvRows>(lines, std::move(first), keyColumns);
}

}  // namespace kvferry::benchmarks
