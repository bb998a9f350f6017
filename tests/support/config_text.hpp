#pragma once

#include "kvferry/detail/text_file.hpp"
#include "model/readers.hpp"

namespace kvferry::test {

/// From the bytes of a config.json, or of a file written from CacheSpec::toJson().
inline CacheSpec specFromConfigText(std::string_view text, std::optional<KvDtype> dtype = std::nullopt) {
  return detail::kvcache::readModelText(detail::decodeText(text), dtype).spec;
}

}  // namespace kvferry::test
