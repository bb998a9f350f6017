#pragma once

#include <string_view>

namespace kvferry::detail::kvcache {

/// Whether `word` is in a list that is separated by spaces.
inline bool isListed(std::string_view word, std::string_view list) {
  for (auto at = list.find(word); !word.empty() && at != std::string_view::npos; at = list.find(word, at + 1)) {
    auto const end = at + word.size();
    if ((at == 0 || list[at - 1] == ' ') && (end == list.size() || list[end] == ' ')) return true;
  }
  return false;
}

}  // namespace kvferry::detail::kvcache
