#include <cstdint>
#include <nlohmann/json.hpp>
#include <utility>

#include "kvferry/detail/fail.hpp"
#include "replay/trace_rows.hpp"
#include "replay/trace_text.hpp"

namespace kvferry::benchmarks {
namespace {

std::string cellText(nlohmann::json const& value) {
  if (value.is_structured()) return value.is_array() ? "[...]" : "{...}";
  // Most of a trace is such numbers, and dump() is slow to start.
  if (value.is_number_unsigned()) return std::to_string(value.get<std::uint64_t>());
  return value.is_string() ? trimmed(value.get_ref<std::string const&>()) : value.dump();
}

[[noreturn]] void refuseIdList(std::string const& column, std::string const& text) {
  refuseLine("{} is '{}', but must be a list such as [4, 5]", detail::printable(column), detail::printable(text, 40));
}

std::vector<std::string> idsInList(std::string const& column, nlohmann::json const& list) {
  if (!list.is_array()) refuseIdList(column, cellText(list));
  std::vector<std::string> ids;
  ids.reserve(list.size());
  for (auto const& id : list) {
    auto& text = ids.emplace_back(cellText(id));
    if (!id.is_number() && !id.is_string()) {
      refuseLine("{} holds '{}', which is not an id", detail::printable(column), text);
    }
    if (id.is_number_float() && text.ends_with(".0")) text.resize(text.size() - 2);
  }
  return ids;
}

class JsonRows final : public TraceRows {
 public:
  JsonRows(detail::LineReader& lines, std::string first) : lines_(lines), line_(std::move(first)) {}

  TraceSyntax syntax() const override { return TraceSyntax::JsonLines; }

  bool next() override {
    if (std::exchange(started_, true) && !nextContentLine(lines_, line_)) return false;
    try {
      row_ = nlohmann::json::parse(line_);
    } catch (nlohmann::json::parse_error const& error) {
      constexpr std::size_t kAround = 30;
      auto const near = std::string_view(line_).substr(error.byte > kAround ? error.byte - kAround : 0, 2 * kAround);
      refuseLine("it is not one whole JSON object: byte {} is wrong or missing, in {}", error.byte,
                 detail::printable(near));
    } catch (nlohmann::json::out_of_range const& error) {
      refuseLine("{}", detail::printable(error.what()));
    }
    if (!row_.is_object()) refuseLine("it is not one whole JSON object: {}", detail::printable(line_, 80));
    return true;
  }

  bool has(std::string const& column) const override { return find(column) != nullptr; }

  std::optional<std::string> text(std::string const& column) const override {
    auto const* const value = find(column);
    if (value == nullptr || value->is_null()) return std::nullopt;
    return cellText(*value);
  }

  std::vector<std::string> ids(std::string const& column) const override {
    auto const* const value = find(column);
    if (value == nullptr || value->is_null()) return {};
    return idsInList(column, *value);
  }

  std::vector<std::string> columns() const override {
    std::vector<std::string> keys;
    for (auto const& item : row_.items()) keys.push_back(item.key());
    return keys;
  }

 private:
  nlohmann::json const* find(std::string_view column) const {
    auto const* object = &row_;
    while (!object->contains(column)) {
      auto const dot = column.find('.');
      if (dot == std::string_view::npos || !object->contains(column.substr(0, dot))) return nullptr;
      object = &object->at(column.substr(0, dot));
      column.remove_prefix(dot + 1);
    }
    return &object->at(column);
  }

  detail::LineReader& lines_;
  std::string line_;
  bool started_ = false;
  nlohmann::json row_;
};

}  // namespace

std::unique_ptr<TraceRows> jsonRows(detail::LineReader& lines, std::string first) {
  return std::make_unique<JsonRows>(lines, std::move(first));
}

std::vector<std::string> idsInCell(std::string const& column, std::string const& cell) {
  if (cell.empty()) return {};
  auto const list = nlohmann::json::parse(cell, nullptr, false);
  if (list.is_discarded()) refuseIdList(column, cell);
  return idsInList(column, list);
}

}  // namespace kvferry::benchmarks
