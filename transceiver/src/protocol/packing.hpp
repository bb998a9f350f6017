#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <concepts>
#include <cstring>
#include <iterator>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kvferry/detail/fail.hpp"

/// Structs to and from MessagePack maps. A struct takes part by specialising Schema, which names each field once for
/// both directions. Reading ignores keys that it does not know, and throws Protocol for anything else that is amiss.
namespace kvferry::detail::wire {

using Json = nlohmann::json;

inline constexpr std::size_t kMaxNesting = 16;
inline constexpr std::size_t kMaxValues = 1U << 18U;

/// `static void fields(auto& field, auto& value)` calls field(key, member) for each member, or field.binary for bytes,
/// or field.bulk for bytes that may run to megabytes.
template <class T>
struct Schema;

/// `static Json pack(T const&)` and `static T unpack(Json const&)`, for a type that is not a map.
template <class T>
struct Scalar;

template <class T>
concept HasScalar = requires(T const& value) { Scalar<T>::pack(value); };

using ByteSpan = std::span<std::uint8_t const>;

/// Bulk fields follow the map, in reverse order, where they are copied whole and not parsed a byte at a time.
struct Tail {
  std::vector<ByteSpan> pieces;
  std::size_t bytes = 0;
};

/// What follows the map of a document that is being read.
struct Document {
  ByteSpan bytes;
  std::size_t untaken = bytes.size();
};

template <class T>
Json pack(T const& value, Tail& tail);
template <class T>
void unpack(Json const& json, T& value, Document& document);

inline ByteSpan bytesIn(auto const& items) {
  return {reinterpret_cast<std::uint8_t const*>(items.data()), items.size() * sizeof(items[0])};
}

static_assert(std::endian::native == std::endian::little, "binary fields are little-endian");

struct FieldWriter {
  Json& map;
  Tail& tail;

  template <class T>
  void operator()(char const* key, T const& value) {
    map[key] = pack(value, tail);
  }

  template <class T>
  void operator()(char const* key, std::optional<T> const& value) {
    if (value) (*this)(key, *value);
  }

  void binary(char const* key, auto const& items) {
    auto const bytes = bytesIn(items);
    map[key] = Json::binary({bytes.begin(), bytes.end()});
  }

  void binary(char const* key, std::optional<std::string> const& bytes) {
    if (bytes) binary(key, *bytes);
  }

  /// In the map it is [how far before the document's end it starts, its size].
  void bulk(char const* key, auto const& items) {
    auto const size = tail.pieces.emplace_back(bytesIn(items)).size();
    map[key] = Json::array({tail.bytes += size, size});
  }
};

struct FieldReader {
  Json const& map;
  Document& document;

  Json const& at(char const* key) const {
    auto const found = map.find(key);
    if (found == map.end()) fail(ErrorCode::Protocol, "'{}' is missing", key);
    return *found;
  }

  template <class T>
  void operator()(char const* key, T& value) {
    auto const& json = at(key);
    try {
      unpack(json, value, document);
    } catch (Error const& error) {
      fail(ErrorCode::Protocol, "'{}': {}", key, error.what());
    }
  }

  template <class T>
  void operator()(char const* key, std::optional<T>& value) {
    if (map.contains(key)) (*this)(key, value.emplace());
  }

  void binary(char const* key, auto& items) {
    auto const& json = at(key);
    if (!json.is_binary()) fail(ErrorCode::Protocol, "'{}' is not binary", key);
    assign(key, items, json.get_binary());
  }

  void binary(char const* key, std::optional<std::string>& bytes) {
    if (map.contains(key)) binary(key, bytes.emplace());
  }

  void bulk(char const* key, auto& items) {
    std::vector<std::size_t> place;
    (*this)(key, place);
    // Counting what is taken keeps many fields that name the same bytes from multiplying them.
    if (place.size() != 2 || place[0] > document.bytes.size() || place[1] > std::min(place[0], document.untaken)) {
      fail(ErrorCode::Protocol, "'{}' lies outside the message", key);
    }
    document.untaken -= place[1];
    assign(key, items, document.bytes.last(place[0]).first(place[1]));
  }

  static void assign(char const* key, auto& items, ByteSpan bytes) {
    if (bytes.size() % sizeof(items[0]) != 0) fail(ErrorCode::Protocol, "'{}' is not a whole number of items", key);
    items.resize(bytes.size() / sizeof(items[0]));
    if (!bytes.empty()) std::memcpy(items.data(), bytes.data(), bytes.size());
  }
};

template <class T>
Json pack(T const& value, Tail& tail) {
  if constexpr (std::integral<T> || std::same_as<T, std::string>) {
    return value;
  } else if constexpr (HasScalar<T>) {
    return Scalar<T>::pack(value);
  } else if constexpr (requires { value.begin(); }) {
    auto array = Json::array();
    for (auto const& item : value) array.push_back(pack(item, tail));
    return array;
  } else {
    auto map = Json::object();
    FieldWriter writer{map, tail};
    Schema<T>::fields(writer, value);
    return map;
  }
}

template <class T>
void unpack(Json const& json, T& value, Document& document) {
  auto const expect = [](bool holds, char const* what) {
    if (!holds) fail(ErrorCode::Protocol, "expected {}", what);
  };
  if constexpr (std::same_as<T, bool>) {
    expect(json.is_boolean(), "true or false");
    value = json.get<bool>();
  } else if constexpr (std::unsigned_integral<T>) {
    expect(json.is_number_unsigned() && json.get<std::uint64_t>() <= std::numeric_limits<T>::max(),
           "an unsigned number in range");
    value = json.get<T>();
  } else if constexpr (std::same_as<T, std::string>) {
    expect(json.is_string(), "a string");
    value = json.get<std::string>();
  } else if constexpr (HasScalar<T>) {
    value = Scalar<T>::unpack(json);
  } else if constexpr (requires { value.begin(); }) {
    expect(json.is_array(), "an array");
    value.resize(json.size());
    for (std::size_t i = 0; i < value.size(); ++i) unpack(json[i], value[i], document);
  } else {
    expect(json.is_object(), "a map");
    FieldReader reader{json, document};
    Schema<T>::fields(reader, value);
  }
}

template <class T>
T unpacked(Json const& json, ByteSpan bytes = {}) {
  T value{};
  Document document{bytes};
  unpack(json, value, document);
  return value;
}

/// `extra` has keys to write beside the value's own.
template <class T>
std::vector<std::uint8_t> writeDocument(T const& value, Json extra = Json::object()) {
  Tail tail;
  FieldWriter writer{extra, tail};
  Schema<T>::fields(writer, value);
  auto bytes = Json::to_msgpack(extra);
  bytes.reserve(bytes.size() + tail.bytes);
  for (auto piece = tail.pieces.rbegin(); piece != tail.pieces.rend(); ++piece) {
    bytes.insert(bytes.end(), piece->begin(), piece->end());
  }
  return bytes;
}

/// Builds a document from the parser's events, and stops one that is too deep or too large before it costs anything.
class BoundedBuilder {
 public:
  explicit BoundedBuilder(Json& root) : next_(&root) {}

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(std::int64_t value) { return add(value); }
  bool number_unsigned(std::uint64_t value) { return add(value); }
  bool number_float(double value, std::string const&) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  bool binary(Json::binary_t& value) { return add(Json::binary(std::move(value))); }
  bool start_object(std::size_t) { return descend(Json::object()); }
  bool start_array(std::size_t) { return descend(Json::array()); }
  bool end_object() { return ascend(); }
  bool end_array() { return ascend(); }
  bool key(std::string& name) {
    next_ = &(*open_[depth_ - 1])[std::move(name)];
    return true;
  }
  bool parse_error(std::size_t position, std::string const&, Json::exception const&) {
    fail(ErrorCode::Protocol, "not MessagePack, at byte {}", position);
  }

 private:
  bool add(Json value) {
    if (++values_ > kMaxValues) fail(ErrorCode::Protocol, "more than {} values", kMaxValues);
    if (depth_ != 0 && open_[depth_ - 1]->is_array()) next_ = &open_[depth_ - 1]->emplace_back();
    *next_ = std::move(value);
    return true;
  }
  bool descend(Json container) {
    if (depth_ == kMaxNesting) fail(ErrorCode::Protocol, "nested more than {} deep", kMaxNesting);
    add(std::move(container));
    open_[depth_++] = next_;
    return true;
  }
  bool ascend() {
    --depth_;
    return true;
  }

  Json* next_;  ///< Where the next value goes, or the last went.
  std::array<Json*, kMaxNesting> open_{};
  std::size_t depth_ = 0;
  std::size_t values_ = 0;
};

/// An input iterator whose copies all move one position, which therefore tells how much the parser took.
struct SharedCursor : std::iterator_traits<char const*> {
  using iterator_category = std::input_iterator_tag;

  std::uint8_t const** position;

  char operator*() const { return static_cast<char>(**position); }
  SharedCursor& operator++() {
    ++*position;
    return *this;
  }
  bool operator==(SharedCursor const& other) const { return *position == *other.position; }
};

/// Reads the value at the start of `bytes`, and leaves them with what follows it.
inline Json takeValue(ByteSpan& bytes) {
  auto const* next = bytes.data();
  auto const* end = next + bytes.size();
  Json json;
  BoundedBuilder builder(json);
  Json::sax_parse(SharedCursor{{}, &next}, SharedCursor{{}, &end}, &builder, Json::input_format_t::msgpack,
                  /*strict=*/false);
  bytes = {next, end};
  return json;
}

/// For a document that has no bulk fields.
template <class T>
T readDocument(ByteSpan bytes) {
  auto const json = takeValue(bytes);
  if (!bytes.empty()) fail(ErrorCode::Protocol, "{} bytes follow its end", bytes.size());
  return unpacked<T>(json);
}

}  // namespace kvferry::detail::wire
