#include "cli/table.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace kvferry::tools {
namespace {

/// Counts UTF-8 characters, not bytes.
std::size_t widthOf(std::string_view text) {
  return std::ranges::count_if(text, [](unsigned char c) { return (c & 0xc0U) != 0x80U; });
}

}  // namespace

std::string Table::toString() const {
  std::vector<std::size_t> widths;
  for (auto const& row : rows_) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t c = 0; c < row.size(); ++c) widths[c] = std::max(widths[c], widthOf(row[c]));
  }

  std::string text;
  for (auto const& row : rows_) {
    std::string line;
    for (std::size_t c = 0; c < row.size(); ++c) {
      std::string const padding(widths[c] - widthOf(row[c]), ' ');
      bool const alignsRight = !alignment_.empty() && alignment_[std::min(c, alignment_.size() - 1)] == 'r';
      line += alignsRight ? padding + row[c] : row[c] + padding;
      line += "  ";
    }
    line.erase(line.find_last_not_of(' ') + 1);
    text += line + '\n';
  }
  return text;
}

void Table::print() const { fmt::print("{}", toString()); }

std::string withCommas(std::uint64_t number) { return fmt::format("{}", fmt::group_digits(number)); }

}  // namespace kvferry::tools
