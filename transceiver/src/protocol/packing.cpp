#include "protocol/packing.hpp"

#include <msgpack/null_visitor.hpp>

namespace kvferry::detail::wire {
namespace {

constexpr std::size_t kMaxNesting = 16;
constexpr std::size_t kMaxValues = 1U << 18U;

/// msgpack::unpack allocates what an array or a map claims to hold. This pass shows first that it is all there.
struct LimitChecker : msgpack::null_visitor {
  bool start_array(std::uint32_t /*size*/) { return descend(); }
  bool start_map(std::uint32_t /*size*/) { return descend(); }
  bool end_array() { return ascend(); }
  bool end_map() { return ascend(); }
  bool start_array_item() { return count(); }
  bool start_map_value() { return count(); }

  bool descend() {
    if (++depth > kMaxNesting) fail(ErrorCode::Protocol, "nested more than {} deep", kMaxNesting);
    return true;
  }
  bool ascend() { return depth-- != 0; }
  bool count() {
    if (++values > kMaxValues) fail(ErrorCode::Protocol, "more than {} values", kMaxValues);
    return true;
  }

  std::size_t depth = 0;
  std::size_t values = 1;
};

}  // namespace

FieldReader::FieldReader(std::span<std::uint8_t const> bytes) {
  std::span const text(reinterpret_cast<char const*>(bytes.data()), bytes.size());
  std::size_t end = 0;
  LimitChecker checker;
  if (!msgpack::parse(text.data(), text.size(), end, checker)) {
    fail(ErrorCode::Protocol, "not MessagePack, at byte {}", end);
  }
  root_ = msgpack::unpack(text.data(), end, [](msgpack::type::object_type, std::size_t, void*) { return true; });
  tail_ = text.subspan(end);
  untaken_ = tail_.size();
}

msgpack::object const* FieldReader::find(std::string_view key) const {
  if (map_->type != msgpack::type::MAP) return nullptr;
  for (auto const& [name, value] : std::span(map_->via.map.ptr, map_->via.map.size)) {
    if (name.type == msgpack::type::STR && key == std::string_view(name.via.str.ptr, name.via.str.size)) return &value;
  }
  return nullptr;
}

msgpack::object const& FieldReader::at(std::string_view key) const {
  auto const* const value = find(key);
  if (value == nullptr) fail(ErrorCode::Protocol, "'{}' is missing", key);
  return *value;
}

std::span<char const> FieldReader::takeBulk(std::string_view key) {
  std::vector<std::size_t> place;
  (*this)(key, place);
  if (place.size() != 2 || place[0] > tail_.size() || place[1] > std::min(place[0], untaken_)) {
    fail(ErrorCode::Protocol, "'{}' lies outside the message", key);
  }
  untaken_ -= place[1];
  return tail_.last(place[0]).first(place[1]);
}

}  // namespace kvferry::detail::wire
