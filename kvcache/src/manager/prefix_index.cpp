#include "manager/prefix_index.hpp"

#include <algorithm>
#include <bit>

#include <array>
#include "kvferry/detail/check.hpp"
#include "kvferry/detail/system.hpp"
#include "manager/huge_pages.hpp"

namespace kvferry::detail::kvcache {

std::uint64_t hashBlock(std::uint64_t key, std::uint64_t parentHash, std::span<TokenId const> tokens) {
  constexpr std::uint64_t kOdd = 0x9E3779B97F4A7C15;
  std::uint64_t hash = parentHash;
  for (auto const token : tokens) {
    auto const product = static_cast<__uint128_t>(hash ^ kOdd) * (key ^ static_cast<std::uint32_t>(token));
    hash = static_cast<std::uint64_t>(product) ^ static_cast<std::uint64_t>(product >> 64U);
  }
  return hash;
}

PrefixIndex::PrefixIndex(std::size_t tokensInNode, std::size_t groups, std::size_t expectedNodes, BlockHash hash)
    : tokensInNode_(tokensInNode),
      groups_(groups),
      key_(randomWord() | std::uint64_t{1} << 63U),
      hash_(hash),
      buckets_(std::bit_ceil(expectedNodes + 1), kNoNode) {
  // Growing these would stall a step. Pages that are never used cost nothing.
  std::size_t const room = expectedNodes + expectedNodes / 8;
  reserveOnHugePages(nodes_, room);
  reserveOnHugePages(tokens_, room * tokensInNode);
  reserveOnHugePages(places_, room * groups);
}

NodeId PrefixIndex::findRoot(std::string const& key) const {
  auto const found = roots_.find(key);
  return found == roots_.end() ? kNoNode : found->second;
}

NodeId PrefixIndex::findChild(NodeId parent, std::span<TokenId const> tokens) const {
  return find(parent, hash_(key_, nodes_[parent].hash, tokens), tokens);
}

NodeId PrefixIndex::find(NodeId parent, std::uint64_t hash, std::span<TokenId const> tokens) const {
  auto const matches = [&](NodeId id) {
    return nodes_[id].hash == hash && nodes_[id].parent == parent &&
           std::equal(tokens.begin(), tokens.end(), &tokens_[id * tokensInNode_]);
  };
  if (NodeId const child = nodes_[parent].child; child != kNoNode && matches(child)) return child;
  if (nodes_[parent].otherChildren == 0) return kNoNode;
  NodeId id = buckets_[bucketOf(hash)];
  while (id != kNoNode && !matches(id)) id = nodes_[id].next;
  return id;
}

NodeId PrefixIndex::holdRoot(std::string const& key) {
  NodeId root = findRoot(key);
  if (root == kNoNode) {
    root = add({.hash = hash_(key_, nextRoot_++, std::array<TokenId, 1>{}), .epoch = epoch_});
    rootEntries_.emplace(root, roots_.emplace(key, root).first);
  }
  hold(root);
  return root;
}

void PrefixIndex::extend(NodeId& tip, std::span<TokenId const> tokens, std::vector<NodeId>& path) {
  path.clear();
  NodeId node = tip;
  for (; !tokens.empty(); tokens = tokens.subspan(tokensInNode_)) {
    auto const own = tokens.first(tokensInNode_);
    std::uint64_t const hash = hash_(key_, nodes_[node].hash, own);
    NodeId const known = find(node, hash, own);
    node = path.emplace_back(known != kNoNode ? known : addChild(node, hash, own));
  }
  hold(node);
  drop(std::exchange(tip, node));
}

NodeId PrefixIndex::add(TreeNode const& node) {
  if (unused_ != kNoNode) {
    NodeId const id = std::exchange(unused_, nodes_[unused_].next);
    nodes_[id] = node;
    return id;
  }
  tokens_.resize((nodes_.size() + 1) * tokensInNode_);
  places_.resize((nodes_.size() + 1) * groups_);
  nodes_.push_back(node);
  return static_cast<NodeId>(nodes_.size() - 1);
}

NodeId PrefixIndex::addChild(NodeId parent, std::uint64_t hash, std::span<TokenId const> tokens) {
  NodeId const id = add({.hash = hash, .parent = parent, .epoch = nodes_[parent].epoch});
  std::copy(tokens.begin(), tokens.end(), &tokens_[id * tokensInNode_]);
  if (nodes_[parent].child == kNoNode) {
    nodes_[parent].child = id;
  } else {
    nodes_[id].next = std::exchange(buckets_[bucketOf(hash)], id);
    ++nodes_[parent].otherChildren;
  }
  hold(parent);
  return id;
}

void PrefixIndex::drop(NodeId node) noexcept {
  while (node != kNoNode) {
    KVFERRY_CHECK(nodes_[node].holds != 0);
    if (--nodes_[node].holds != 0) return;
    KVFERRY_CHECK(nodes_[node].child == kNoNode && nodes_[node].otherChildren == 0);
    unlist(node);
    nodes_[node].next = std::exchange(unused_, node);
    node = nodes_[node].parent;
  }
}

void PrefixIndex::unlist(NodeId node) noexcept {
  NodeId const parent = nodes_[node].parent;
  if (parent == kNoNode) {
    if (auto entry = rootEntries_.extract(node)) roots_.erase(entry.mapped());
  } else if (nodes_[parent].child == node) {
    nodes_[parent].child = kNoNode;
  } else {
    NodeId* link = &buckets_[bucketOf(nodes_[node].hash)];
    while (*link != node) link = &nodes_[*link].next;
    *link = nodes_[node].next;
    --nodes_[parent].otherChildren;
  }
}

void PrefixIndex::retireAll() {
  ++epoch_;
  rootEntries_.clear();
  roots_.clear();
}

}  // namespace kvferry::detail::kvcache
