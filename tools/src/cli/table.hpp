#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace kvferry::tools {

/// Rows of text in aligned columns.
class Table {
 public:
  /// One letter for each column: 'l' aligns it left, and 'r' right. Further columns are aligned like the last.
  explicit Table(std::string_view alignment = "l") : alignment_(alignment) {}

  /// Rows may differ in length. An empty one is a blank line.
  void add(std::vector<std::string> row) { rows_.push_back(std::move(row)); }

  std::string toString() const;
  void print() const;

 private:
  std::string alignment_;
  std::vector<std::vector<std::string>> rows_;
};

/// "131,072"
std::string withCommas(std::uint64_t number);

}  // namespace kvferry::tools
