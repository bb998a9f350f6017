#include "identity/entries.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <vector>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::kvcache {
namespace {

constexpr std::size_t kLongestShown = 80;

std::string canonicalText(nlohmann::json const& value) {
  if (value.is_string()) return value.get<std::string>();
  if (value.is_number()) return fmt::format("{}", value.get<double>());
  if (!value.is_structured()) return value.dump();
  std::vector<std::string> items;
  for (auto const& item : value.items()) {
    items.push_back((value.is_object() ? item.key() + ": " : "") + canonicalText(item.value()));
  }
  return fmt::format("[{}]", fmt::join(items, ", "));
}

std::string shownOrDigested(std::string_view text) {
  if (text.size() <= kLongestShown && printable(text) == text) return std::string(text);
  return "digest " + shortDigest(Sha256().add(text).finish());
}

}  // namespace

std::string shortDigest(Sha256::Value const& digest) { return toHex(std::span(digest).first(16)); }

void setEntry(ModelIdentity& identity, std::string_view name, nlohmann::json const& value) {
  if (!value.is_null()) identity[shownOrDigested(name)] = shownOrDigested(canonicalText(value));
}

nlohmann::json const& settingOf(nlohmann::json const& object, std::initializer_list<std::string_view> keys) {
  static nlohmann::json const kUnset;
  for (auto const key : keys) {
    if (auto const found = object.find(key); found != object.end() && !found->is_null()) return *found;
  }
  return kUnset;
}

}  // namespace kvferry::detail::kvcache
