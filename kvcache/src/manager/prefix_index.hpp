#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "kvferry/kv_cache_manager.hpp"

namespace kvferry::detail::kvcache {

using NodeId = std::uint32_t;
inline constexpr NodeId kNoNode = std::numeric_limits<NodeId>::max();

enum class Tier : std::uint8_t { Pool, Host };

/// Where one group keeps a node's block, if anywhere.
struct BlockPlace {
  BlockId block = kNoBlock;
  Tier tier = Tier::Pool;

  explicit operator bool() const { return block != kNoBlock; }
  friend bool operator==(BlockPlace, BlockPlace) = default;
};

/// Chains a block's tokens to the hash of the prefix before it. Any function gives right results, and a poor one slow
/// ones.
std::uint64_t hashBlock(std::uint64_t key, std::uint64_t parentHash, std::span<TokenId const> tokens);
using BlockHash = decltype(&hashBlock);

/// The known prefixes, as trees with one root for each salt and one node for each block of tokens.
///
/// A chained hash only finds candidates: a match needs the same parent and the same tokens, so a collision costs time
/// and nothing else. The hash is keyed at random so that no prompt can be crafted to cost that time.
///
/// Most nodes have one child, which they point to. Only further children go in the hash table, so a prompt reads it
/// only where it differs from another.
///
/// A node lives for as long as it is held. Its children hold it.
class PrefixIndex {
 public:
  PrefixIndex(std::size_t tokensInNode, std::size_t groups, std::size_t expectedNodes, BlockHash hash);

  NodeId findRoot(std::string const& key) const;
  NodeId findChild(NodeId parent, std::span<TokenId const> tokens) const;

  /// Finds or adds the root, and holds it.
  NodeId holdRoot(std::string const& key);

  /// Finds or adds a chain of nodes for `tokens` below `tip`, lists them in `path`, and moves a hold from `tip` to the
  /// last.
  void extend(NodeId& tip, std::span<TokenId const> tokens, std::vector<NodeId>& path);

  void hold(NodeId node) { ++nodes_[node].holds; }
  void drop(NodeId node) noexcept;

  NodeId parentOf(NodeId node) const { return nodes_[node].parent; }
  BlockPlace& place(NodeId node, std::size_t group) { return places_[node * groups_ + group]; }
  BlockPlace place(NodeId node, std::size_t group) const { return places_[node * groups_ + group]; }

  /// Hints that a node will soon be used. Inlined by force: GCC drops calls to a function that only prefetches.
  [[gnu::always_inline]] void prefetch(NodeId node) const {
    __builtin_prefetch(&nodes_[node]);
    __builtin_prefetch(&places_[node * groups_]);
    __builtin_prefetch(&tokens_[node * tokensInNode_]);
  }

  /// Makes every present node, and all that are added below them, unreachable from a root.
  void retireAll();
  bool isRetired(NodeId node) const { return nodes_[node].epoch != epoch_; }

 private:
  struct TreeNode {
    std::uint64_t hash = 0;
    NodeId parent = kNoNode;
    NodeId next = kNoNode;  ///< In its bucket, or among the unused nodes.
    NodeId child = kNoNode;
    std::uint32_t otherChildren = 0;
    std::uint32_t holds = 0;
    std::uint32_t epoch = 0;
  };

  std::size_t bucketOf(std::uint64_t hash) const { return hash & (buckets_.size() - 1); }
  NodeId find(NodeId parent, std::uint64_t hash, std::span<TokenId const> tokens) const;
  NodeId add(TreeNode const& node);
  NodeId addChild(NodeId parent, std::uint64_t hash, std::span<TokenId const> tokens);
  void unlist(NodeId node) noexcept;

  std::size_t tokensInNode_;
  std::size_t groups_;
  std::uint64_t key_;
  BlockHash hash_;
  std::uint64_t nextRoot_ = 0;
  std::uint32_t epoch_ = 0;

  std::vector<TreeNode> nodes_;
  std::vector<TokenId> tokens_;
  std::vector<BlockPlace> places_;
  NodeId unused_ = kNoNode;

  std::vector<NodeId> buckets_;
  std::map<std::string, NodeId> roots_;
  std::map<NodeId, std::map<std::string, NodeId>::iterator> rootEntries_;
};

}  // namespace kvferry::detail::kvcache
