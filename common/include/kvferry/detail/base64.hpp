#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace kvferry::detail {

enum class Base64 {
  Padded,  ///< The standard alphabet, with padding.
  Url,     ///< The alphabet for URLs, without padding.
};

std::string toBase64(std::string_view bytes, Base64 form = Base64::Padded);

/// Nothing unless toBase64() gives exactly this text for some bytes.
std::optional<std::string> fromBase64(std::string_view text, Base64 form = Base64::Padded);

}  // namespace kvferry::detail
