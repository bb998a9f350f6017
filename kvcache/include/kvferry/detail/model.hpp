#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kvferry/spec.hpp"

namespace kvferry::detail {

enum class DtypeSource {
  Caller,
  Config,
  Default,  ///< Neither named a type, so it is bf16.
};

struct ModelReading {
  CacheSpec spec;
  DtypeSource dtypeSource = DtypeSource::Caller;
};

/// CacheSpec::fromModel(), with where the KV type came from. It reads no weights, so only a spec file has an identity.
ModelReading readModel(std::string_view model, std::optional<KvDtype> dtype);

/// The format of the spec's keys and values, or of its state if it has nothing else.
std::string const& kvFormatOf(CacheSpec const& spec);

/// Throws InvalidArgument.
Retention parseRetention(std::string_view name);

std::vector<std::string_view> builtInModels();

}  // namespace kvferry::detail
