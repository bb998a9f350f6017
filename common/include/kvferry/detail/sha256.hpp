#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace kvferry::detail {

/// SHA-256 of all that is added, in order.
class Sha256 {
 public:
  using Value = std::array<std::uint8_t, 32>;

  Sha256();

  Sha256& add(std::span<std::byte const> bytes);
  Sha256& add(std::string_view text) { return add(std::as_bytes(std::span(text))); }

  /// Nothing can be added afterwards.
  Value finish();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

/// HMAC with SHA-256.
Sha256::Value hmac(std::string_view key, std::string_view text);

/// Two lower-case digits for each byte.
std::string toHex(std::span<std::uint8_t const> bytes);

}  // namespace kvferry::detail
