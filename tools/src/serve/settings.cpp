#include "serve/settings.hpp"

#include <unistd.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <cctype>
#include <set>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"
#include "kvferry/detail/suggest.hpp"
#include "kvferry/detail/system.hpp"
#include "serve/config_file.hpp"

namespace kvferry::tools {
namespace {

using detail::fail;
using detail::printable;

constexpr std::string_view kPrefix = "KVFERRY_";

/// "CACHE_SIZE" to "cache-size".
std::string toKey(std::string_view name) {
  std::string key;
  for (unsigned char const c : name) key += c == '_' ? '-' : static_cast<char>(std::tolower(c));
  return key;
}

std::string toVariable(std::string_view key) {
  std::string name(kPrefix);
  for (unsigned char const c : key) name += c == '-' ? '_' : static_cast<char>(std::toupper(c));
  return name;
}

std::string_view nearestKey(Command& command, std::string_view key) {
  std::vector<std::string_view> keys;
  for (auto const& option : command.options()) keys.push_back(std::string_view(option.name).substr(2));
  return detail::nearestName(key, keys);
}

void setUnlessGiven(Option& option, std::string_view value, std::string_view source) {
  if (!option.given) detail::prefixErrors(source, [&] { option.set(value); });
}

/// A scalar, or a list of them with `separator` in between.
std::string joined(YAML::Node const& value, char separator, std::string_view source) {
  if (value.IsScalar()) return value.Scalar();
  if (value.IsNull()) fail(ErrorCode::InvalidArgument, "{}: a key has no value", source);
  std::string text;
  for (auto const& item : value) {
    if (value.IsMap() || !item.IsScalar())
      fail(ErrorCode::InvalidArgument, "{}: the value is nested too deeply", source);
    if (!text.empty()) text += separator;
    text += item.Scalar();
  }
  return text;
}

/// As the flag would take it: [a, b] is "a,b", and {attention_dp: True, stages: [1, 3]} "attention_dp=1,stages=1:3".
std::string flatten(YAML::Node const& value, std::string_view source) {
  if (!value.IsMap()) return joined(value, ',', source);
  std::string text;
  for (auto const& item : value) {
    auto const& key = item.first.Scalar();
    auto element = joined(item.second, ':', source);
    if (bool on = false; key == "attention_dp" && YAML::convert<bool>::decode(item.second, on))
      element = on ? "1" : "0";
    text += fmt::format("{}{}={}", text.empty() ? "" : ",", key, element);
  }
  return text;
}

}  // namespace

void applyEnvironment(Command& command) {
  for (auto const& [name, value] : detail::variables()) {
    if (!name.starts_with(kPrefix) || value.empty()) continue;
    auto const key = toKey(name.substr(kPrefix.size()));
    if (auto* const option = command.find("--" + key)) {
      setUnlessGiven(*option, value, name);
    } else if (key != "secret" && key != "ca-file" && !key.starts_with("test-")) {
      detail::log(detail::LogLevel::Warning, "ignoring the unknown variable {}; the nearest is {}", name,
                  toVariable(nearestKey(command, key)));
    }
  }
}

void applyConfigFile(Command& command, std::string const& path) {
  std::set<std::string> seen;
  for (auto const& item : readConfigFile(path)) {
    auto const source = fmt::format("{}:{}", printable(path), item.first.Mark().line + 1);
    auto const written = printable(item.first.Scalar());
    auto const key = toKey(written);
    auto* const option = command.find("--" + key);
    if (option == nullptr) {
      std::string nearest(nearestKey(command, key));
      if (written.find('_') != std::string::npos) std::ranges::replace(nearest, '-', '_');
      fail(ErrorCode::InvalidArgument, "{}: unknown key '{}': did you mean '{}'?", source, written, nearest);
    }
    if (key == "config") fail(ErrorCode::InvalidArgument, "{}: a config file cannot name another", source);
    if (!seen.insert(key).second) fail(ErrorCode::InvalidArgument, "{}: '{}' is given twice", source, written);
    if (item.second.IsNull()) fail(ErrorCode::InvalidArgument, "{}: '{}' has no value", source, written);
    auto const value = flatten(item.second, source);
    setUnlessGiven(*option, option->flag ? toKey(value) : value, source);
  }
}

}  // namespace kvferry::tools
