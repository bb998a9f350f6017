#pragma once

#include <memory>
#include <unordered_map>

#include "directory/directory_keys.hpp"

namespace kvferry::server {

/// The prefixes that this rank has told the directory of, as a tree of runs. It has their tokens, so that it can ask
/// the cache which have been evicted.
class PublishedPrefixes {
 public:
  PublishedPrefixes(KvCacheManager const& cache, DirectoryKeys const& keys) : cache_(cache), keys_(keys) {}

  /// Adds as much of the prompt as the cache holds, and returns the keys that are new.
  std::vector<std::string> add(Prompt prompt);

  /// Takes out what the cache no longer holds, and returns those keys.
  std::vector<std::string> sweep();

  std::vector<std::string> all() const;

 private:
  struct Run {
    std::string parent;  ///< Empty for a prompt's first.
    Prompt part;         ///< The run's tokens. Only a first run has the salt and the input key.
    std::size_t children = 0;
  };

  std::size_t runsHeld(Prompt const& prompt) const;
  Prompt promptUpTo(std::string const& key) const;

  KvCacheManager const& cache_;
  DirectoryKeys const& keys_;
  std::unordered_map<std::string, Run> runs_;
};

}  // namespace kvferry::server
