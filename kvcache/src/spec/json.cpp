#include "spec/json.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/model.hpp"
#include "spec/limits.hpp"

namespace kvferry {
namespace {

using detail::fail;
using nlohmann::json;

constexpr std::uint32_t kFirstVersion = 1;

/// A reader of version 1 would ignore tokens_per_cell and chunked. Only a spec that uses one has this version, which
/// that reader refuses.
constexpr std::uint32_t kLatestVersion = 2;

constexpr int kMaxDepth = 32;

/// The position of a string's closing quote, or one at or past the end of `text` if it has none.
std::size_t endOfJsonString(std::string_view text, std::size_t openingQuote) {
  auto i = openingQuote + 1;
  while (i < text.size() && text[i] != '"') i += text[i] == '\\' ? 2 : 1;
  return i;
}

/// Copying or printing a value recurses, so its depth must be bounded. The parser's own callback could check that, but
/// it makes parsing quadratic in the length of a list.
bool nestsTooDeeply(std::string_view text) {
  int depth = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"')
      i = endOfJsonString(text, i);
    else if (text[i] == '[' || text[i] == '{')
      ++depth;
    else if (text[i] == ']' || text[i] == '}')
      --depth;
    if (depth > kMaxDepth) return true;
  }
  return false;
}

json const& member(json const& object, char const* key) {
  auto const found = object.find(key);
  if (found == object.end()) fail(ErrorCode::InvalidArgument, "cache spec: '{}' is missing", key);
  return *found;
}

[[noreturn]] void failType(char const* key, std::string_view wanted, json const& value) {
  fail(ErrorCode::InvalidArgument, "cache spec: '{}' must be {}, not {}", key, wanted,
       detail::printable(value.dump(), 60));
}

/// `Value` is a string, a bool or an unsigned number. `key` is for the message.
template <class Value>
Value valueAs(json const& value, char const* key) {
  if constexpr (std::is_same_v<Value, std::string>) {
    if (!value.is_string()) failType(key, "a string", value);
  } else if constexpr (std::is_same_v<Value, bool>) {
    if (!value.is_boolean()) failType(key, "true or false", value);
  } else if (!value.is_number_unsigned() || !std::in_range<Value>(value.get<std::uint64_t>())) {
    failType(key, fmt::format("a whole number from 0 to {}", std::numeric_limits<Value>::max()), value);
  }
  return value.get<Value>();
}

template <class Value>
Value readField(json const& object, char const* key) {
  return valueAs<Value>(member(object, key), key);
}

/// Empty, false or 0 if it is absent.
template <class Value>
Value readOptional(json const& object, char const* key) {
  return object.contains(key) ? readField<Value>(object, key) : Value{};
}

json const& readList(json const& object, char const* key) {
  auto const& value = member(object, key);
  if (!value.is_array()) failType(key, "a list", value);
  return value;
}

GroupSpec readGroup(json const& object) {
  GroupSpec group{.name = readField<std::string>(object, "name")};
  for (auto const& layer : readList(object, "layers")) group.layers.push_back(valueAs<std::uint32_t>(layer, "layers"));
  for (auto const& part : readList(object, "parts")) {
    group.parts.push_back({readField<std::string>(part, "name"), readField<std::uint32_t>(part, "heads"),
                           readField<std::uint32_t>(part, "cell_bytes"), readField<std::string>(part, "format")});
  }
  if (object.contains("retention"))
    group.retention = detail::parseRetention(readField<std::string>(object, "retention"));
  group.window = readOptional<Tokens>(object, "window");
  group.sinkTokens = readOptional<Tokens>(object, "sink_tokens");
  group.tiled = readOptional<bool>(object, "tiled");
  group.chunked = readOptional<bool>(object, "chunked");
  if (object.contains("tokens_per_cell")) group.tokensPerCell = readField<std::uint32_t>(object, "tokens_per_cell");
  return group;
}

std::uint32_t versionOf(CacheSpec const& spec) {
  auto const needsLatest = [](GroupSpec const& group) { return group.tokensPerCell != 1 || group.chunked; };
  return std::ranges::any_of(spec.groups, needsLatest) ? kLatestVersion : kFirstVersion;
}

std::map<std::string, std::string> readIdentity(json const& object) {
  if (!object.contains("identity")) return {};
  auto const& entries = member(object, "identity");
  if (!entries.is_object() || !std::ranges::all_of(entries, &json::is_string)) {
    failType("identity", "an object whose values are strings", entries);
  }
  return entries.get<std::map<std::string, std::string>>();
}

json writeGroup(GroupSpec const& group) {
  json object{{"name", group.name}, {"layers", group.layers}, {"retention", toString(group.retention)}};
  auto& parts = object["parts"] = json::array();
  for (auto const& part : group.parts) {
    parts.push_back(
        {{"name", part.name}, {"heads", part.heads}, {"cell_bytes", part.cellBytes}, {"format", part.format}});
  }
  if (group.window != 0) object["window"] = group.window;
  if (group.sinkTokens != 0) object["sink_tokens"] = group.sinkTokens;
  if (group.tiled) object["tiled"] = true;
  if (group.chunked) object["chunked"] = true;
  if (group.tokensPerCell != 1) object["tokens_per_cell"] = group.tokensPerCell;
  return object;
}

}  // namespace

json detail::kvcache::parseJsonObject(std::string_view text, std::string_view what, Bytes limit) {
  if (text.size() > limit) fail(ErrorCode::InvalidArgument, "{} is larger than {}", what, formatBytes(limit));
  // The parser would take a NUL for the end of the text, and accept whatever follows.
  if (text.find('\0') != std::string_view::npos) {
    fail(ErrorCode::InvalidArgument, "{} is not valid JSON: it has NUL bytes, so it is binary or not UTF-8", what);
  }
  if (nestsTooDeeply(text)) fail(ErrorCode::InvalidArgument, "{} nests more than {} levels deep", what, kMaxDepth);
  json value;
  try {
    value = json::parse(text);
  } catch (json::exception const& error) {
    std::string_view const reason = error.what();
    fail(ErrorCode::InvalidArgument, "{} is not valid JSON: {}", what, printable(reason.substr(reason.find(' ') + 1)));
  }
  if (!value.is_object()) fail(ErrorCode::InvalidArgument, "{} is a JSON {}, not an object", what, value.type_name());
  return value;
}

json detail::kvcache::parsePythonJson(std::string_view text, std::string_view what) {
  constexpr std::array<std::string_view, 3> kNonFinite{"-Infinity", "Infinity", "NaN"};
  std::string strict;
  while (!text.empty()) {
    auto const word = std::ranges::find_if(kNonFinite, [&](std::string_view w) { return text.starts_with(w); });
    bool const isWord = word != kNonFinite.end();
    auto const piece = isWord ? *word : text.substr(0, text.front() == '"' ? endOfJsonString(text, 0) + 1 : 1);
    strict += isWord ? fmt::format("\"{}\"", piece) : std::string(piece);
    text.remove_prefix(piece.size());
  }
  return parseJsonObject(strict, what);
}

std::string CacheSpec::toJson() const {
  json object{{detail::kvcache::kSpecVersionKey, versionOf(*this)},
              {"model", model},
              {"revision", revision},
              {"layers", layers}};
  object["groups"] = json::array();
  for (auto const& group : groups) object["groups"].push_back(writeGroup(group));
  if (!identity.empty()) object["identity"] = identity;
  return object.dump(-1, ' ', false, json::error_handler_t::replace);
}

CacheSpec CacheSpec::fromJson(std::string_view json) {
  auto const object = detail::kvcache::parseJsonObject(json, "the cache spec");
  auto const version = readField<std::uint32_t>(object, detail::kvcache::kSpecVersionKey);
  if (version != kFirstVersion && version != kLatestVersion) {
    fail(ErrorCode::Unsupported, "the cache spec has version {}, and this release reads versions {} and {}", version,
         kFirstVersion, kLatestVersion);
  }
  CacheSpec spec;
  spec.model = readOptional<std::string>(object, "model");
  spec.revision = readOptional<std::string>(object, "revision");
  spec.layers = readField<std::uint32_t>(object, "layers");
  for (auto const& group : readList(object, "groups")) spec.groups.push_back(readGroup(group));
  spec.identity = readIdentity(object);
  spec.validate();
  if (version < versionOf(spec)) {
    fail(ErrorCode::InvalidArgument, "cache spec: 'tokens_per_cell' and 'chunked' need '{}' to be {}",
         detail::kvcache::kSpecVersionKey, kLatestVersion);
  }
  return spec;
}

}  // namespace kvferry
