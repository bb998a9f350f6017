// Starting a sequence: finding its prefix, and taking its blocks.

#include <cstring>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/sha256.hpp"
#include "manager/cache.hpp"

namespace kvferry::detail::kvcache {
namespace {

/// Everything but the tokens that a block's contents depend on. The length keeps the two strings apart.
std::string rootKey(SequenceOptions const& options) {
  return fmt::format("{}:{}:{}{}", options.crossTokens, options.salt.size(), options.salt, options.inputKey);
}

/// Computing needs the window that ends with the prefix. A fetch needs only what is left of it in the last window.
Tokens firstNeeded(GroupSpec const& group, Tokens reused, Tokens tokens, SequenceOptions const& options) {
  return windowStart(group, options.forFetch ? tokens : reused);
}

}  // namespace

SaltTag Cache::tagOf(std::string const& salt) const {
  if (salt.empty()) return 1;
  auto const digest = Sha256().add(saltKey_).add(salt).finish();
  SaltTag tag = 0;
  std::memcpy(&tag, digest.data(), sizeof tag);
  return tag | 2U;
}

bool Cache::mayShare(std::span<TokenId const> ids, SequenceOptions const& options) const {
  return tokensInNode_ != 0 && !ids.empty() && (options.crossTokens == 0 || !options.inputKey.empty());
}

/// The nodes of the longest prefix for which every group has the blocks that the sequence needs.
std::vector<NodeId> Cache::match(std::span<TokenId const> ids, SequenceOptions const& options) const {
  // Computing on from a prefix would need the recurrent state at its end, which is gone. A fetch brings the state.
  if (!mayShare(ids, options) || (has(Retention::State) && !options.forFetch)) return {};
  return match(ids, options, (ids.size() - (options.forFetch ? 0 : 1)) / tokensInNode_);
}

/// The same, of at most `limit` nodes.
std::vector<NodeId> Cache::match(std::span<TokenId const> ids, SequenceOptions const& options,
                                 std::size_t limit) const {
  auto const& index = store_.index();
  std::vector<NodeId> path;
  std::vector<Tokens> presentFrom(groups());
  std::size_t usable = 0;
  for (NodeId node = index.findRoot(rootKey(options)); node != kNoNode && path.size() < limit;) {
    Tokens const begin = path.size() * tokensInNode_;
    Tokens const end = begin + tokensInNode_;
    node = index.findChild(node, ids.subspan(begin, tokensInNode_));
    if (node == kNoNode) break;
    path.push_back(node);

    bool complete = true;
    for (std::uint32_t g = 0; g < groups(); ++g) {
      if (!followsTokens(spec(g))) continue;
      if (!index.place(path.back(), g)) {
        presentFrom[g] = end;
        // No longer prefix can do without this block.
        if (spec(g).retention == Retention::All || begin < spec(g).sinkTokens) node = kNoNode;
      }
      complete = complete && presentFrom[g] <= firstNeeded(spec(g), end, ids.size(), options);
    }
    if (complete && node != kNoNode) usable = path.size();
  }
  path.resize(usable);
  return path;
}

Tokens Cache::cachedTokens(std::span<TokenId const> ids, SequenceOptions const& options) const {
  Lock const lock(accounts_);
  return match(ids, options).size() * tokensInNode_;
}

EntrySet Cache::entriesAtStart(SequenceContents const& sequence, std::uint32_t group,
                               SequenceOptions const& options) const {
  TableMap const map = mapOf(sequence, group);
  Tokens const tokens = sequence.tokens;
  if (spec(group).retention == Retention::Cross) return {map.cover(0, options.crossTokens)};
  if (spec(group).retention != Retention::Window) return {map.cover(0, tokens)};

  Range const sinks = map.cover(0, std::min(tokens, spec(group).sinkTokens));
  Range const kept = map.cover(windowStart(spec(group), tokens), tokens);
  if (options.forFetch) return {sinks, kept};
  Tokens const chunk = std::min(options.firstChunk.value_or(tokens), tokens - sequence.reused);
  return {sinks, map.cover(windowStart(spec(group), sequence.reused), sequence.reused + chunk), kept};
}

void Cache::fillTable(SequenceContents& sequence, std::uint32_t group, EntrySet const& entries,
                      std::span<NodeId const> prefix) {
  auto const& index = store_.index();
  // Holding the whole prefix first keeps it from being evicted for the blocks that are taken below.
  entries.forEachBelow(prefix.size(), [&](std::uint32_t i) {
    accounts_.assumeHeld();
    store_.hold(group, index.place(prefix[i], group));
  });
  auto& ids = sequence.tables[group].ids;
  entries.forEachBelow(ids.size(), [&](std::uint32_t i) {
    accounts_.assumeHeld();
    if (i >= prefix.size()) {
      ids[i] = store_.take(group, sequence.saltTag);
      return;
    }
    BlockPlace const place = index.place(prefix[i], group);
    ids[i] = place.tier == Tier::Pool ? place.block : store_.restore(group, prefix[i], sequence.saltTag);
  });
}

Sequence Cache::allocate(Tokens tokens, std::span<TokenId const> ids, SequenceOptions const& options) {
  if (tokens == 0 || tokens > kMaxTokens || options.crossTokens > kMaxTokens) {
    fail(ErrorCode::InvalidArgument, "a sequence needs 1 to {} tokens, not {}", kMaxTokens,
         options.crossTokens > kMaxTokens ? options.crossTokens : tokens);
  }
  if (options.crossTokens != 0 && !has(Retention::Cross)) {
    fail(ErrorCode::InvalidArgument, "crossTokens is {}, but the model has no cross attention", options.crossTokens);
  }
  auto contents = emptyContents(tokens, options);
  contents.ids = {ids.begin(), ids.end()};

  Sequence result;  // Before the locks, which its destructor needs.
  BlockTransaction transaction(*this);
  auto const path = match(ids, options);
  start(result, std::move(contents), path, options);
  totals_.prefixQueries += ids.empty() ? 0 : 1;
  totals_.prefixHits += path.empty() ? 0 : 1;
  totals_.queriedTokens += ids.size();
  totals_.reusedTokens += path.size() * tokensInNode_;
  transaction.finish();
  return result;
}

SequenceContents Cache::emptyContents(Tokens tokens, SequenceOptions const& options) const {
  return {.tokens = tokens,
          .promptTokens = tokens,
          .salt = options.salt,
          .saltTag = tagOf(options.salt),
          .inputKey = options.inputKey,
          .tables = std::vector<BlockTable>(groups()),
          .validFrom = std::vector<Tokens>(groups())};
}

/// Makes `result` a sequence that shares the blocks of `path`, and has new ones for the rest.
void Cache::start(Sequence& result, SequenceContents contents, std::span<NodeId const> path,
                  SequenceOptions const& options) {
  Tokens const tokens = contents.tokens;
  auto const prefixOf = [&](std::uint32_t g) { return path.first(followsTokens(spec(g)) ? path.size() : 0); };
  contents.chained = path.size();
  contents.computed = contents.reused = path.size() * tokensInNode_;
  contents.awaitsFill =
      options.forFetch && (contents.reused < tokens || has(Retention::State) || options.crossTokens != 0);

  for (std::uint32_t g = 0; g < groups(); ++g) {
    bool const isCross = spec(g).retention == Retention::Cross;
    if (isCross) contents.tables[g].tokens = options.crossTokens;
    EntrySet const entries = entriesAtStart(contents, g, options);
    std::uint64_t needed = entries.size();
    entries.forEachBelow(prefixOf(g).size(), [&](std::uint32_t i) {
      accounts_.assumeHeld();
      BlockPlace const place = store_.index().place(path[i], g);
      if (place.tier == Tier::Pool && store_.pool(g).holds(place.block) != 0) --needed;
    });
    requireAvailable(g, needed);
    contents.tables[g].ids.assign(mapOf(contents, g).entriesFor(isCross ? options.crossTokens : tokens), kNoBlock);
    contents.validFrom[g] = std::min(contents.reused, firstNeeded(spec(g), contents.reused, tokens, options));
  }

  auto const sequence = newSequence(std::move(contents));
  result = SequenceAccess::own(sequence);
  if (!path.empty()) {
    store_.index().hold(sequence->tip = path.back());
  } else if (mayShare(sequence->ids, options)) {
    sequence->tip = store_.index().holdRoot(rootKey(options));
  }
  for (std::uint32_t g = 0; g < groups(); ++g) {
    fillTable(*sequence, g, entriesAtStart(*sequence, g, options), prefixOf(g));
  }
}

/// Whether, with this prefix pinned too, each group would have as many blocks free or cached as pinned.
bool Cache::mayPin(std::span<NodeId const> path) const {
  Tokens const tokens = path.size() * tokensInNode_;
  SequenceContents const whole{.tokens = tokens, .promptTokens = tokens};
  for (std::uint32_t g = 0; g < groups(); ++g) {
    if (!followsTokens(spec(g))) continue;
    auto const& pool = store_.pool(g);
    std::uint64_t cost = 0;
    entriesAtStart(whole, g, {.forFetch = true}).forEachBelow(path.size(), [&](std::uint32_t i) {
      accounts_.assumeHeld();
      BlockPlace const place = store_.index().place(path[i], g);
      bool const isHeld = place.tier == Tier::Pool && pool.holds(place.block) != 0;
      // One that nothing holds joins the pinned blocks, and also leaves the others.
      cost += !isHeld ? 2 : pool.isPinned(place.block) ? 0 : 1;
    });
    if (cost != 0 && pool.counts().pinned + cost > pool.available()) return false;
  }
  return true;
}

std::optional<CachedPrefix> Cache::pinPrefix(std::span<TokenId const> ids, std::string const& salt,
                                             std::string const& inputKey) {
  // Whoever fetches it will compute on from its end, so it is matched as for computing.
  SequenceOptions options{.salt = salt, .inputKey = inputKey};
  if (!mayShare(ids, options) || has(Retention::State)) return std::nullopt;

  Sequence sequence;  // Before the locks, which its destructor needs.
  BlockTransaction transaction(*this);
  auto path = match(ids, options, ids.size() / tokensInNode_);
  while (!path.empty() && !mayPin(path)) path = match(ids, options, path.size() / 2);
  if (path.empty()) return std::nullopt;
  options.forFetch = true;
  start(sequence, emptyContents(path.size() * tokensInNode_, options), path, options);
  transaction.finish();

  CachedPrefix prefix{sequence.blocks(), layout_.memory.isCuda() ? After(stream_.load()) : After()};
  prefix.blocks.tokenDigest = digestTokens(ids.first(prefix.blocks.tokens));
  return prefix;
}

}  // namespace kvferry::detail::kvcache
