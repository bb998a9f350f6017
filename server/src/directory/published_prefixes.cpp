#include "directory/published_prefixes.hpp"

#include <algorithm>
#include <ranges>

#include "kvferry/detail/plan.hpp"

namespace kvferry::server {

/// A run that ends inside a block counts if the blocks before that one are there.
std::size_t PublishedPrefixes::runsHeld(Prompt const& prompt) const {
  auto const held =
      cache_.cachedTokens(prompt.tokens, {.salt = prompt.salt, .forFetch = true, .inputKey = prompt.inputKey});
  if (held == 0) return 0;
  return std::min<Tokens>(prompt.tokens.size(), held + detail::tokensInBlock(cache_.layout(), 0) - 1) / kRunTokens;
}

std::vector<std::string> PublishedPrefixes::add(Prompt prompt) {
  prompt.tokens.resize(runsHeld(prompt) * kRunTokens);
  std::vector<std::string> added;
  std::string parent;
  auto tokens = std::span(prompt.tokens);
  for (auto& key : keys_.keysOf(prompt)) {
    if (!runs_.contains(key)) {
      auto& run = runs_[key] = {parent, {{tokens.data(), tokens.data() + kRunTokens}}};
      if (parent.empty()) {
        run.part.salt = prompt.salt;
        run.part.inputKey = prompt.inputKey;
      } else {
        ++runs_.at(parent).children;
      }
      added.push_back(key);
    }
    parent = std::move(key);
    tokens = tokens.subspan(kRunTokens);
  }
  return added;
}

Prompt PublishedPrefixes::promptUpTo(std::string const& key) const {
  std::vector<Run const*> path{&runs_.at(key)};
  while (!path.back()->parent.empty()) path.push_back(&runs_.at(path.back()->parent));
  auto prompt = path.back()->part;
  std::for_each(path.rbegin() + 1, path.rend(), [&](Run const* run) {
    prompt.tokens.insert(prompt.tokens.end(), run->part.tokens.begin(), run->part.tokens.end());
  });
  return prompt;
}

std::vector<std::string> PublishedPrefixes::sweep() {
  std::vector<std::string> ends;
  for (auto const& [key, run] : runs_) {
    if (run.children == 0) ends.push_back(key);
  }
  std::vector<std::string> gone;
  for (auto& key : ends) {
    auto const prompt = promptUpTo(key);
    for (auto lost = prompt.tokens.size() / kRunTokens - runsHeld(prompt); lost > 0 && runs_.at(key).children == 0;
         --lost) {
      gone.push_back(key);
      key = runs_.extract(key).mapped().parent;
      if (!key.empty()) --runs_.at(key).children;
    }
  }
  return gone;
}

std::vector<std::string> PublishedPrefixes::all() const {
  auto const keys = std::views::keys(runs_);
  return {keys.begin(), keys.end()};
}

}  // namespace kvferry::server
