#include "harness/cache_values.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <random>

#include "kvferry/detail/fail.hpp"

namespace kvferry::benchmarks {
namespace {

std::shared_ptr<CacheValues> normalValues() {
  std::mt19937_64 random;
  std::normal_distribution<float> normal;
  std::vector<std::uint16_t> bf16(1U << 18U);
  for (auto& value : bf16) value = static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(normal(random)) >> 16U);
  return std::make_shared<CacheValues>(std::move(bf16), 1, 1);
}

/// A bf16 as a float with fewer bits of exponent, rounded towards zero and to no more than the code `largest`.
std::uint32_t narrow(std::uint32_t bf16, unsigned exponentBits, unsigned mantissaBits, std::uint32_t largest) {
  int const exponent = static_cast<int>(bf16 >> 7U & 0xFFU) - 127 + (1 << (exponentBits - 1)) - 1;
  std::uint32_t const significand = (0x80U | (bf16 & 0x7FU)) << mantissaBits >> 7U;
  // The significand's leading one adds one to the exponent.
  std::uint32_t const magnitude = exponent > 0
                                      ? (static_cast<std::uint32_t>(exponent - 1) << mantissaBits) + significand
                                      : significand >> std::min(1 - exponent, 31);
  return bf16 >> 15U << (exponentBits + mantissaBits) | std::min(magnitude, largest);
}

template <class Value>
std::vector<std::uint64_t> convert(std::vector<std::uint16_t> const& bf16, auto const& encode) {
  std::vector<std::uint64_t> words(bf16.size() * sizeof(Value) / 8);
  auto* next = reinterpret_cast<std::byte*>(words.data());
  for (std::uint32_t const each : bf16) {
    auto const value = static_cast<Value>(encode(each));
    std::memcpy(next, &value, sizeof value);
    next += sizeof value;
  }
  return words;
}

}  // namespace

std::shared_ptr<CacheValues> CacheValues::load(std::string const& data) {
  if (data == "random") return nullptr;
  if (data == "normal") return normalValues();
  return detail::prefixErrors(fmt::format("--data '{}'", detail::printable(data)), [&] { return readCacheDump(data); });
}

CacheValues::CacheValues(std::vector<std::uint16_t> bf16, std::size_t layers, std::size_t parts)
    : bf16_(std::move(bf16)), layers_(layers), parts_(parts) {}

CacheValues::Table const* CacheValues::in(std::string const& format) {
  if (auto const found = tables_.find(format); found != tables_.end()) return &found->second;
  Table table;
  if (format == "bf16") {
    table = {convert<std::uint16_t>(bf16_, [](auto value) { return value; }), 0x000F'000F'000F'000F};
  } else if (format == "fp16") {
    table = {convert<std::uint16_t>(bf16_, [](auto value) { return narrow(value, 5, 10, 0x7BFF); }),
             0x007F'007F'007F'007F};
  } else if (format == "fp32") {
    table = {convert<std::uint32_t>(bf16_, [](auto value) { return value << 16U; }), 0x000F'FFFF'000F'FFFF};
  } else if (format == "fp8") {
    table = {convert<std::uint8_t>(bf16_, [](auto value) { return narrow(value, 4, 3, 0x7E); }), 0x0303'0303'0303'0303};
  } else {
    return nullptr;
  }
  return &(tables_[format] = std::move(table));
}

std::span<std::uint64_t const> CacheValues::run(Table const& table, std::size_t layer, std::size_t part) const {
  auto const words = table.words.size() / (layers_ * parts_);
  return std::span(table.words).subspan((layer % layers_ * parts_ + part % parts_) * words, words);
}

std::size_t CacheValues::fingerprint() const {
  return std::hash<std::string_view>{}({reinterpret_cast<char const*>(bf16_.data()), 2 * bf16_.size()});
}

}  // namespace kvferry::benchmarks
