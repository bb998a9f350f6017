#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "kvferry/spec.hpp"

namespace kvferry::detail {

/// As in CacheSpec::identity. An entry is left out where its value is not known, since peers compare only the entries
/// that both have. Peers of different releases compare them too, so a value that is derived in a new way needs a new
/// name.
using ModelIdentity = std::map<std::string, std::string>;

/// For what readModel() takes. A folder, or its config.json or params.json, gives its settings and a sample of its
/// weights. A config under another name gives its settings. Anything else gives nothing.
///
/// Weights that cannot be read are logged and left out. Throws InvalidArgument for a malformed config.
ModelIdentity identifyModel(std::string_view model);

/// For a model's or a PEFT adapter's folder, which may be an empty path. `config` is the JSON text of the config in
/// effect, and replaces the folder's.
ModelIdentity identifyCheckpoint(std::filesystem::path const& folder, std::optional<std::string_view> config);

/// Whether an entry of this name describes weights. A revision stands in for such entries.
bool isAboutWeights(std::string_view name);

/// Whether the spec has a revision or a sample of the model's weights.
bool identifiesWeights(CacheSpec const& spec);

/// Whether requireSameSpec() would notice that the two have different weights.
bool comparesWeights(CacheSpec const& context, CacheSpec const& generation);

/// The part of requireSameSpec() that compares identities, for specs that are equal otherwise. Throws Mismatch.
void requireSameIdentity(CacheSpec const& context, CacheSpec const& generation);

}  // namespace kvferry::detail
