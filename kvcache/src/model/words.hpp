#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

namespace kvferry::detail::kvcache {

/// Views into `text`.
inline std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  while (!text.empty()) {
    pieces.push_back(text.substr(0, text.find(separator)));
    text.remove_prefix(std::min(text.size(), pieces.back().size() + 1));
  }
  return pieces;
}

/// Whether `word` is in a list that is separated by spaces.
inline bool isListed(std::string_view word, std::string_view list) {
  for (auto at = list.find(word); !word.empty() && at != std::string_view::npos; at = list.find(word, at + 1)) {
    auto const end = at + word.size();
    if ((at == 0 || list[at - 1] == ' ') && (end == list.size() || list[end] == ' ')) return true;
  }
  return false;
}

}  // namespace kvferry::detail::kvcache
