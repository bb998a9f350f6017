#pragma once

#include <nlohmann/json.hpp>

#include "kvferry/detail/identity.hpp"

namespace kvferry::detail::kvcache {

// Each adds entries for the settings that change the values of K and V. A file and the config that an engine makes of
// it, with defaults filled in and keys renamed, must agree on every entry that both have.

/// From a Hugging Face config. `modelOpt` is the folder's hf_quant_config.json, or null.
void addConfigSettings(ModelIdentity& identity, nlohmann::json const& config, nlohmann::json const& modelOpt);

/// From the decoder's part of a Hugging Face config.
void addRopeSettings(ModelIdentity& identity, nlohmann::json const& decoder);

/// From Mistral's params.json.
void addMistralSettings(ModelIdentity& identity, nlohmann::json const& params);

/// From PEFT's adapter_config.json.
void addAdapterSettings(ModelIdentity& identity, nlohmann::json const& config);

}  // namespace kvferry::detail::kvcache
