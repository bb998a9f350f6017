#include "manager/prefix_index.hpp"

#include <algorithm>
#include <bit>

#include "kvferry/detail/system.hpp"

namespace kvferry::detail {
namespace {

/// How many nodes ahead extend() asks for buckets, which in a large cache are its only scattered reads.
constexpr std::size_t kLookAhead = 16;

std::uint64_t fold(std::uint64_t a, std::uint64_t b) {
  auto const product = static_cast<__uint128_t>(a) * b;
  return static_cast<std::uint64_t>(product) ^ static_cast<std::uint64_t>(product >> 64U);
}

}  // namespace

PrefixIndex::PrefixIndex(std::size_t tokensInNode, std::size_t groups, std::size_t expectedNodes)
    : tokensInNode_(tokensInNode),
      groups_(groups),
      key_(randomWord() | std::uint64_t{1} << 63U),
      buckets_(std::bit_ceil(4 * expectedNodes + 1), kNoNode) {
  // Growing these would stall a step. Pages that are never used cost nothing.
  std::size_t const room = expectedNodes + expectedNodes / 8;
  nodes_.reserve(room);
  tokens_.reserve(room * tokensInNode);
  places_.reserve(room * groups);
}

std::uint64_t PrefixIndex::hashOf(std::uint64_t parentHash, std::span<TokenId const> tokens) const {
  constexpr std::uint64_t kOdd = 0x9E3779B97F4A7C15;
  std::uint64_t hash = parentHash;
  for (auto const token : tokens) hash = fold(hash ^ kOdd, key_ ^ static_cast<std::uint32_t>(token));
  return hash & hashMask_;
}

NodeId PrefixIndex::findRoot(std::string const& key) const {
  auto const found = roots_.find(key);
  return found == roots_.end() ? kNoNode : found->second;
}

NodeId PrefixIndex::findChild(NodeId parent, std::span<TokenId const> tokens) const {
  return find(parent, hashOf(nodes_[parent].hash, tokens), tokens);
}

NodeId PrefixIndex::find(NodeId parent, std::uint64_t hash, std::span<TokenId const> tokens) const {
  for (NodeId id = buckets_[bucketOf(hash)]; id != kNoNode; id = nodes_[id].next) {
    if (nodes_[id].hash == hash && nodes_[id].parent == parent &&
        std::equal(tokens.begin(), tokens.end(), &tokens_[id * tokensInNode_])) {
      return id;
    }
  }
  return kNoNode;
}

NodeId PrefixIndex::holdRoot(std::string const& key) {
  NodeId root = findRoot(key);
  if (root == kNoNode) {
    root = add({.hash = fold(key_, key_ + nextRoot_++) & hashMask_, .era = era_});
    rootEntries_.emplace(root, roots_.emplace(key, root).first);
  }
  hold(root);
  return root;
}

void PrefixIndex::extend(NodeId& tip, std::span<TokenId const> tokens, std::vector<NodeId>& path) {
  std::size_t const count = tokens.size() / tokensInNode_;
  auto const tokensOf = [&](std::size_t i) { return tokens.subspan(i * tokensInNode_, tokensInNode_); };
  path.clear();
  hashes_.clear();
  std::uint64_t hash = nodes_[tip].hash;
  NodeId node = tip;
  for (std::size_t i = 0; i < count; ++i) {
    while (hashes_.size() < std::min(count, i + kLookAhead)) {
      hash = hashes_.emplace_back(hashOf(hash, tokensOf(hashes_.size())));
      __builtin_prefetch(&buckets_[bucketOf(hash)]);
    }
    if (std::size_t const soon = i + kLookAhead / 2; soon < count) {
      if (NodeId const first = buckets_[bucketOf(hashes_[soon])]; first != kNoNode) __builtin_prefetch(&nodes_[first]);
    }
    NodeId const known = find(node, hashes_[i], tokensOf(i));
    node = path.emplace_back(known != kNoNode ? known : addChild(node, hashes_[i], tokensOf(i)));
  }
  hold(node);
  drop(std::exchange(tip, node));
}

NodeId PrefixIndex::add(Node const& node) {
  if (unused_ != kNoNode) {
    NodeId const id = std::exchange(unused_, nodes_[unused_].next);
    nodes_[id] = node;
    return id;
  }
  if (nodes_.size() >= buckets_.size()) growBuckets();
  tokens_.resize((nodes_.size() + 1) * tokensInNode_);
  places_.resize((nodes_.size() + 1) * groups_);
  nodes_.push_back(node);
  return static_cast<NodeId>(nodes_.size() - 1);
}

NodeId PrefixIndex::addChild(NodeId parent, std::uint64_t hash, std::span<TokenId const> tokens) {
  NodeId const id = add({.hash = hash, .parent = parent, .era = nodes_[parent].era});
  std::copy(tokens.begin(), tokens.end(), &tokens_[id * tokensInNode_]);
  nodes_[id].next = std::exchange(buckets_[bucketOf(hash)], id);
  hold(parent);
  return id;
}

void PrefixIndex::drop(NodeId node) noexcept {
  while (node != kNoNode && --nodes_[node].holds == 0) {
    unlist(node);
    nodes_[node].next = std::exchange(unused_, node);
    node = nodes_[node].parent;
  }
}

void PrefixIndex::unlist(NodeId node) noexcept {
  if (nodes_[node].parent != kNoNode) {
    NodeId* link = &buckets_[bucketOf(nodes_[node].hash)];
    while (*link != node) link = &nodes_[*link].next;
    *link = nodes_[node].next;
  } else if (auto entry = rootEntries_.extract(node)) {
    roots_.erase(entry.mapped());
  }
}

// Nodes can outnumber blocks, since those that have left a window still lead to the ones after them.
void PrefixIndex::growBuckets() {
  auto const old = std::exchange(buckets_, std::vector<NodeId>(2 * buckets_.size(), kNoNode));
  for (NodeId id : old) {
    while (id != kNoNode) {
      NodeId& bucket = buckets_[bucketOf(nodes_[id].hash)];
      NodeId const next = std::exchange(nodes_[id].next, bucket);
      bucket = std::exchange(id, next);
    }
  }
}

void PrefixIndex::retireAll() {
  ++era_;
  rootEntries_.clear();
  roots_.clear();
}

}  // namespace kvferry::detail
