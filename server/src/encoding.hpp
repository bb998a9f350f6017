#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

namespace kvferry::server {

using Digest = std::array<unsigned char, 32>;

Digest sha256(std::string_view bytes);

std::string toBase64(std::string_view bytes);
std::optional<std::string> fromBase64(std::string_view text);

/// For one segment of a URL's path, or one value of its query. Decoding leaves a malformed escape as it is.
std::string percentEncode(std::string_view text);
std::string percentDecode(std::string_view text);

}  // namespace kvferry::server
