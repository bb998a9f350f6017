#pragma once

#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace kvferry::benchmarks {

/// The ranks of a job run one build, so plain values travel as their bytes.
template <class Value>
  requires std::is_trivially_copyable_v<Value>
std::string packAll(std::vector<Value> const& values) {
  return values.empty() ? "" : std::string(reinterpret_cast<char const*>(values.data()), values.size() * sizeof(Value));
}

template <class Value>
  requires std::is_trivially_copyable_v<Value>
std::vector<Value> unpackAll(std::string_view bytes) {
  std::vector<Value> values(bytes.size() / sizeof(Value));
  if (!values.empty()) std::memcpy(values.data(), bytes.data(), values.size() * sizeof(Value));
  return values;
}

template <class Value>
std::string pack(Value const& value) {
  return packAll(std::vector{value});
}

/// The value at the start of `bytes`.
template <class Value>
Value unpack(std::string_view bytes) {
  return unpackAll<Value>(bytes.substr(0, sizeof(Value))).at(0);
}

}  // namespace kvferry::benchmarks
