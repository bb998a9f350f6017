#include "model/config.hpp"

#include <cmath>
#include <set>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/text.hpp"
#include "model/readers.hpp"
#include "spec/json.hpp"

namespace kvferry::detail::kvcache {
namespace {

using nlohmann::json;

struct Document {
  json root;
  std::set<json const*> read;
};

std::string shown(json const& value) { return printable(value.dump(), 60); }

bool isOff(json const& value) {
  if (value.is_boolean()) return !value.get<bool>();
  if (value.is_number()) return value.get<double>() == 0 || value.get<double>() == -1;
  return value.empty() || (value.is_string() && value.get_ref<std::string const&>().empty());
}

}  // namespace

struct Config::Object {
  std::shared_ptr<Document> document;
  json const* value = nullptr;
  std::string path;  ///< With a trailing dot, unless it is the root.

  json const* take(std::string_view key) const {
    auto const found = value->find(key);
    if (found == value->end()) return nullptr;
    document->read.insert(&*found);
    return &*found;
  }
};

struct Config::Found {
  json const* value = nullptr;
  Object const* owner = nullptr;
  std::string_view key;

  explicit operator bool() const { return value != nullptr; }
  std::string name() const { return printable(owner->path + std::string(key)); }

  [[noreturn]] void reject(std::string_view wanted, json const& actual) const {
    fail(ErrorCode::InvalidArgument, "'{}' must be {}, not {}", name(), wanted, shown(actual));
  }

  std::uint64_t toCount(json const& item, std::uint64_t least, std::uint64_t most) const {
    // Every limit is far below 2^53, so a double is exact.
    auto const number = item.is_number() ? item.get<double>() : -1;
    if (number < static_cast<double>(least) || number > static_cast<double>(most) || number != std::floor(number)) {
      reject(fmt::format("a whole number from {} to {}", least, most), item);
    }
    return static_cast<std::uint64_t>(number);
  }

  std::string toText(json const& item) const {
    if (!item.is_string()) reject("a string", item);
    return item.get<std::string>();
  }

  json const& list() const {
    if (!value->is_array()) reject("a list", *value);
    return *value;
  }

  void requireOneForEachLayer(std::size_t layers) const {
    if (list().size() != layers) rejectLength("'" + name() + "'", value->size(), layers);
  }

  Config toConfig(json const& item, std::string const& suffix) const {
    if (!item.is_object()) reject("made of objects", item);
    auto path = owner->path + std::string(key) + suffix;
    return Config(std::make_shared<Object>(Object{owner->document, &item, std::move(path)}));
  }
};

Config Config::parse(std::string_view text) {
  auto document = std::make_shared<Document>();
  document->root = parsePythonJson(text, "the config");
  return Config(std::make_shared<Object>(Object{document, &document->root, ""}));
}

Config Config::over(Config const& fallback) const {
  auto merged = *this;
  merged.objects_.insert(merged.objects_.end(), fallback.objects_.begin(), fallback.objects_.end());
  return merged;
}

Config::Found Config::find(Keys keys) const {
  ignore(keys);
  for (auto const& object : objects_) {
    Found found;
    bool present = false;
    for (auto const key : keys) {
      Found const next{object->take(key), object.get(), key};
      present = present || next;
      if (!next || next.value->is_null()) continue;
      if (found && *found.value != *next.value) {
        fail(ErrorCode::InvalidArgument, "'{}' is {} but '{}' is {}, and they mean the same", found.name(),
             shown(*found.value), next.name(), shown(*next.value));
      }
      found = next;
    }
    if (present) return found;
  }
  return {};
}

void Config::ignore(Keys keys) const {
  for (auto const& object : objects_) {
    for (auto const key : keys) object->take(key);
  }
}

bool Config::has(Keys keys) const { return static_cast<bool>(find(keys)); }

bool Config::isText(Keys keys) const {
  auto const found = find(keys);
  return found && found.value->is_string();
}

bool Config::isList(Keys keys) const {
  auto const found = find(keys);
  return found && found.value->is_array();
}

bool Config::isNegative(Keys keys) const {
  auto const found = find(keys);
  return found && found.value->is_number() && found.value->get<double>() < 0;
}

std::optional<bool> Config::flag(Keys keys) const {
  auto const found = find(keys);
  if (!found) return std::nullopt;
  if (!found.value->is_boolean()) found.reject("true or false", *found.value);
  return found.value->get<bool>();
}

std::optional<std::string> Config::text(Keys keys) const {
  auto const found = find(keys);
  if (!found) return std::nullopt;
  return found.toText(*found.value);
}

std::optional<std::vector<std::string>> Config::texts(Keys keys) const {
  auto const found = find(keys);
  if (!found) return std::nullopt;
  std::vector<std::string> texts;
  for (auto const& item : found.list()) texts.push_back(found.toText(item));
  return texts;
}

std::optional<std::uint64_t> Config::count(Keys keys, std::uint64_t most, std::uint64_t least) const {
  auto const found = find(keys);
  if (!found) return std::nullopt;
  return found.toCount(*found.value, least, most);
}

std::uint64_t Config::requireCount(Keys keys, std::uint64_t most, std::uint64_t least) const {
  auto const value = count(keys, most, least);
  if (!value) fail(ErrorCode::InvalidArgument, "{} is missing", quoted(*keys.begin()));
  return *value;
}

std::optional<std::vector<std::uint64_t>> Config::counts(Keys keys, std::uint64_t most) const {
  auto const found = find(keys);
  if (!found) return std::nullopt;
  std::vector<std::uint64_t> counts;
  for (auto const& item : found.list()) counts.push_back(found.toCount(item, 0, most));
  return counts;
}

std::optional<std::uint64_t> Config::cycledCountAt(Keys keys, std::size_t layer, std::size_t layers,
                                                   std::uint64_t most) const {
  auto const found = find(keys);
  if (!found) return std::nullopt;
  auto const& cycle = found.list();
  if (cycle.empty() || layers % cycle.size() != 0) {
    fail(ErrorCode::InvalidArgument, "'{}' has {} entries, which do not repeat evenly over {} layers", found.name(),
         cycle.size(), layers);
  }
  auto const& item = cycle.at(layer % cycle.size());
  if (item.is_null()) return std::nullopt;
  return found.toCount(item, 1, most);
}

std::optional<std::uint64_t> Config::countAt(Keys keys, std::size_t layer, std::size_t layers,
                                             std::uint64_t most) const {
  auto const found = find(keys);
  if (!found) return std::nullopt;
  if (!found.value->is_array()) return found.toCount(*found.value, 1, most);
  found.requireOneForEachLayer(layers);
  return found.toCount(found.value->at(layer), 1, most);
}

std::optional<std::string> Config::textAt(Keys keys, std::size_t layer, std::size_t layers) const {
  auto const found = find(keys);
  if (!found) return std::nullopt;
  if (found.value->is_string()) {
    auto const& letters = found.value->get_ref<std::string const&>();
    if (letters.size() != layers) found.reject(fmt::format("a letter for each of {} layers", layers), *found.value);
    return std::string(1, letters[layer]);
  }
  found.requireOneForEachLayer(layers);
  return found.toText(found.value->at(layer));
}

std::optional<Config> Config::child(std::string_view key) const {
  auto const found = find({key});
  if (!found || !found.value->is_object()) return std::nullopt;
  return found.toConfig(*found.value, ".");
}

std::vector<std::optional<Config>> Config::layerChildren(std::string_view key, std::size_t layers) const {
  std::vector<std::optional<Config>> children(layers);
  auto const found = find({key});
  if (!found) return children;
  if (!found.value->is_structured()) found.reject("a list or an object", *found.value);
  if (found.value->is_array()) found.requireOneForEachLayer(layers);
  for (auto const& item : found.value->items()) {
    auto const layer = toNumber<std::size_t>(item.key());
    if (!layer || *layer >= layers) found.reject(fmt::format("indexed by layers below {}", layers), item.key());
    children[*layer] = found.toConfig(item.value(), fmt::format(".{}.", *layer));
  }
  return children;
}

std::vector<Config::Unread> Config::unread() const {
  auto const& object = *objects_.front();
  std::vector<Unread> unread;
  for (auto const& item : object.value->items()) {
    if (object.document->read.contains(&item.value()) || isOff(item.value())) continue;
    unread.push_back({item.key(), item.value().is_number_float()});
  }
  return unread;
}

std::string Config::quoted(std::string_view key) const {
  return "'" + printable(objects_.front()->path + std::string(key)) + "'";
}

void rejectLength(std::string_view quotedKey, std::size_t entries, std::size_t layers) {
  fail(ErrorCode::InvalidArgument, "{} has {} entries for {} layers", quotedKey, entries, layers);
}

void refuse(std::string_view reason) {
  fail(ErrorCode::Unsupported,
       "{}, so kvferry cannot account for this model's cache. Give its geometry as the model instead, such as {}, or "
       "a spec file (see docs/sizing.md)",
       reason, kGeometryExample);
}

}  // namespace kvferry::detail::kvcache
