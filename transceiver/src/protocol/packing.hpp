#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <concepts>
#include <cstring>
#include <limits>
#include <msgpack/pack.hpp>
#include <msgpack/unpack.hpp>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kvferry/detail/check.hpp"
#include "kvferry/detail/fail.hpp"

/// Structs to and from MessagePack maps. A struct takes part by specialising Schema, which names each field once for
/// both directions. Reading ignores keys that it does not know, and throws Protocol for anything else that is amiss.
namespace kvferry::detail::wire {

static_assert(std::endian::native == std::endian::little, "binary fields are little-endian");

/// `static void fields(auto& field, auto& value)` calls field(key, member) for each member, in the order of the keys;
/// or field.binary for bytes, or field.bulk for bytes that may run to megabytes.
template <class T>
struct Schema;

/// `static auto format(T const&)` and `static T parse(std::string const&)`, for a type that travels as a string.
template <class T>
struct AsText;

template <class T>
concept IsText = requires(T const& value) { AsText<T>::format(value); };

/// Writes one map, and after it the bulk fields' bytes in reverse order, where a reader copies them without parsing.
class FieldWriter {
 public:
  template <class T>
  static std::vector<std::uint8_t> document(T const& value) {
    FieldWriter writer;
    writer.out_.bytes.reserve(256);
    writer.put(value);
    writer.out_.bytes.reserve(writer.out_.bytes.size() + writer.tailBytes_);
    std::for_each(writer.tail_.rbegin(), writer.tail_.rend(),
                  [&](auto piece) { writer.out_.write(piece.data(), piece.size()); });
    return std::move(writer.out_.bytes);
  }

  void operator()(std::string_view key, auto const& value) {
    putKey(key);
    put(value);
  }

  template <class T>
  void operator()(std::string_view key, std::optional<T> const& value) {
    if (value) (*this)(key, *value);
  }

  /// For a field that a reader needs before its turn.
  void peek(std::string_view /*key*/, auto const& /*value*/) {}

  void type(std::string_view name) { (*this)("type", name); }

  void binary(std::string_view key, auto const& items) {
    putKey(key);
    auto const bytes = bytesIn(items);
    auto const size = static_cast<std::uint32_t>(bytes.size());
    packer_.pack_bin(size).pack_bin_body(bytes.data(), size);
  }

  void binary(std::string_view key, std::optional<std::string> const& bytes) {
    if (bytes) binary(key, *bytes);
  }

  /// In the map it is [how far before the document's end it starts, its size].
  void bulk(std::string_view key, auto const& items) {
    auto const size = tail_.emplace_back(bytesIn(items)).size();
    tailBytes_ += size;
    (*this)(key, std::array{tailBytes_, size});
  }

 private:
  struct Output {
    void write(char const* data, std::size_t size) { bytes.insert(bytes.end(), data, data + size); }
    std::vector<std::uint8_t> bytes;
  };

  static std::span<char const> bytesIn(auto const& items) {
    return {reinterpret_cast<char const*>(items.data()), items.size() * sizeof(items[0])};
  }

  /// A map starts as an empty fixmap, whose one byte counts its fields up to 15.
  void putKey(std::string_view key) {
    auto const header = ++out_.bytes[mapHeader_];
    KVFERRY_CHECK(header <= 0x8F);
    put(key);
  }

  template <class T>
  void put(T const& value) {
    if constexpr (std::same_as<T, bool>) {
      value ? packer_.pack_true() : packer_.pack_false();
    } else if constexpr (std::unsigned_integral<T>) {
      packer_.pack_uint64(value);
    } else if constexpr (std::convertible_to<T, std::string_view>) {
      auto const size = static_cast<std::uint32_t>(value.size());
      packer_.pack_str(size).pack_str_body(value.data(), size);
    } else if constexpr (IsText<T>) {
      put(AsText<T>::format(value));
    } else if constexpr (requires { value.begin(); }) {
      packer_.pack_array(static_cast<std::uint32_t>(value.size()));
      for (auto const& item : value) put(item);
    } else {
      auto const outer = std::exchange(mapHeader_, out_.bytes.size());
      packer_.pack_map(0);
      Schema<T>::fields(*this, value);
      mapHeader_ = outer;
    }
  }

  Output out_;
  msgpack::packer<Output> packer_{out_};
  std::size_t mapHeader_ = 0;
  std::vector<std::span<char const>> tail_;
  std::size_t tailBytes_ = 0;
};

/// Reads the map at the start of some bytes, which must outlive it.
class FieldReader {
 public:
  /// Refuses a value that is too deep or too large before it has cost any memory.
  explicit FieldReader(std::span<std::uint8_t const> bytes);

  std::size_t bytesAfterMap() const { return tail_.size(); }

  template <class T>
  T document() {
    T value{};
    get(root_.get(), value);
    return value;
  }

  void operator()(std::string_view key, auto& value) {
    auto const& object = at(key);
    try {
      get(object, value);
    } catch (Error const& error) {
      fail(ErrorCode::Protocol, "'{}': {}", key, error.what());
    }
  }

  template <class T>
  void operator()(std::string_view key, std::optional<T>& value) {
    if (find(key) != nullptr) (*this)(key, value.emplace());
  }

  void peek(std::string_view key, auto& value) { (*this)(key, value); }
  void type(std::string_view /*name*/) {}

  void binary(std::string_view key, auto& items) {
    auto const& object = at(key);
    if (object.type != msgpack::type::BIN) fail(ErrorCode::Protocol, "'{}' is not binary", key);
    assign(key, items, {object.via.bin.ptr, object.via.bin.size});
  }

  void binary(std::string_view key, std::optional<std::string>& bytes) {
    if (find(key) != nullptr) binary(key, bytes.emplace());
  }

  void bulk(std::string_view key, auto& items) { assign(key, items, takeBulk(key)); }

 private:
  msgpack::object const* find(std::string_view key) const;
  msgpack::object const& at(std::string_view key) const;
  std::span<char const> takeBulk(std::string_view key);

  static void assign(std::string_view key, auto& items, std::span<char const> bytes) {
    if (bytes.size() % sizeof(items[0]) != 0) fail(ErrorCode::Protocol, "'{}' is not a whole number of items", key);
    items.resize(bytes.size() / sizeof(items[0]));
    if (!bytes.empty()) std::memcpy(static_cast<void*>(items.data()), bytes.data(), bytes.size());
  }

  template <class T>
  void get(msgpack::object const& object, T& value) {
    auto const expect = [](bool holds, char const* what) {
      if (!holds) fail(ErrorCode::Protocol, "expected {}", what);
    };
    if constexpr (std::same_as<T, bool>) {
      expect(object.type == msgpack::type::BOOLEAN, "true or false");
      value = object.via.boolean;
    } else if constexpr (std::unsigned_integral<T>) {
      expect(object.type == msgpack::type::POSITIVE_INTEGER && object.via.u64 <= std::numeric_limits<T>::max(),
             "an unsigned number in range");
      value = static_cast<T>(object.via.u64);
    } else if constexpr (std::same_as<T, std::string>) {
      expect(object.type == msgpack::type::STR, "a string");
      value.assign(object.via.str.ptr, object.via.str.size);
    } else if constexpr (IsText<T>) {
      std::string text;
      get(object, text);
      value = AsText<T>::parse(text);
    } else if constexpr (requires { value.begin(); }) {
      expect(object.type == msgpack::type::ARRAY, "an array");
      value.resize(object.via.array.size);
      for (std::size_t i = 0; i < value.size(); ++i) get(object.via.array.ptr[i], value[i]);
    } else {
      expect(object.type == msgpack::type::MAP, "a map");
      auto const* const outer = std::exchange(map_, &object);
      Schema<T>::fields(*this, value);
      map_ = outer;
    }
  }

  msgpack::object_handle root_;
  msgpack::object const* map_ = &root_.get();  ///< The one whose fields are being read.
  std::span<char const> tail_;
  std::size_t untaken_ = 0;  ///< Of the tail, so that many fields that name the same bytes cannot multiply them.
};

}  // namespace kvferry::detail::wire
