#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "kvferry/detail/identity.hpp"
#include "kvferry/detail/sha256.hpp"

namespace kvferry::detail::kvcache {

/// The sample of a safetensors checkpoint. Samples that cannot be compared with it are named "weights (KIND)".
inline constexpr char const* kWeightsEntry = "weights";

/// The scales by which an engine divides K and V before it stores them in a quantised cache.
inline constexpr char const* kKvScalesEntry = "kv scales";

/// The first 128 bits, in hexadecimal.
std::string shortDigest(Sha256::Value const& digest);

/// Sets an entry, unless `value` is null. Equal values give equal texts, so 10000.0 is "10000". A long one is digested.
void setEntry(ModelIdentity& identity, std::string_view name, nlohmann::json const& value);

/// The first of `keys` that `object` has, and that is not null. Null if there is none, or if it is not an object.
nlohmann::json const& settingOf(nlohmann::json const& object, std::initializer_list<std::string_view> keys);

}  // namespace kvferry::detail::kvcache
