#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kvferry/kv_cache_manager.hpp"
#include "kvferry/ticket.hpp"

namespace kvferry::server {

/// Tokens, and all else that their cache depends on within one model.
struct Prompt {
  std::vector<TokenId> tokens;
  std::string salt;
  std::string inputKey;
};

/// The directory knows prefixes of whole runs of this many tokens, whatever the nodes' block sizes.
inline constexpr Tokens kRunTokens = 256;

/// The ranks of one node that hold a request together: all of them, or under attention DP those of one TP index.
struct Team {
  std::string id;
  std::size_t ranks = 0;
  std::uint64_t incarnation = 0;  ///< Of its first rank, so that a restart voids what it has published.

  /// As a member of a prefix's set.
  std::string toString() const;
  static std::optional<Team> parse(std::string_view text);

  /// Where the rank at this position keeps its descriptor.
  std::string keyOf(std::size_t position) const;
};

/// The names and values that servers write in the directory. Without the secret, they tell nothing of a prompt or a
/// salt, and cannot be made.
class DirectoryKeys {
 public:
  DirectoryKeys(std::string const& secret, CacheSpec spec);

  /// For each whole run of the prompt, the key of the prefix that ends with it.
  std::vector<std::string> keysOf(Prompt const& prompt) const;

  std::string teamId(std::string const& node, Rank firstRank) const;

  /// A descriptor with the proof that a server wrote it under this key, and back.
  std::string sign(std::string const& key, Descriptor const& descriptor) const;
  std::optional<Descriptor> verify(std::string const& key, std::string_view value) const;

 private:
  std::string key_;
};

}  // namespace kvferry::server
