#include <cstring>

#include "arguments.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/kv_cache_manager.hpp"
#include "lifetime.hpp"

namespace kvferry::python {
namespace {

using namespace nb::literals;

KvCacheOptions toCacheOptions(nb::kwargs const& given) {
  return readOptions<KvCacheOptions>(given, [](OptionReader& reader, auto& options) {
    reader.read("memory", options.memory, toMemory);
    reader.read("capacity", options.capacity, toBytes);
    reader.read("free_fraction", options.freeFraction);
    reader.read("tokens", options.tokens);
    reader.read("blocks", options.blocks);
    reader.read("staging_bytes", options.stagingBytes, toBytes);
    reader.read("block_size", options.blockSize);
    reader.read("topology", options.topology, toTopology);
    reader.read("rank", options.rank);
    reader.read("request_tokens", options.requestTokens);
    reader.read("cross_tokens", options.crossTokens);
    reader.read("step_tokens", options.stepTokens);
    reader.read("prefix_reuse", options.prefixReuse);
    reader.read("host_tier_bytes", options.hostTierBytes, toBytes);
    reader.read("stream", options.stream, toStream);
    reader.read("across_containers", options.acrossContainers);
  });
}

SequenceOptions toSequenceOptions(nb::kwargs const& given) {
  return readOptions<SequenceOptions>(given, [](OptionReader& reader, auto& options) {
    reader.read("salt", options.salt);
    reader.read("for_fetch", options.forFetch);
    reader.read("first_chunk", options.firstChunk);
    reader.read("cross_tokens", options.crossTokens);
    reader.read("input_key", options.inputKey);
  });
}

struct Manager {
  ProcessLocal<KvCacheManager> cache;
  bool followsTorch = false;

  /// For a call that may copy blocks, which has to wait for the kernels that write them.
  KvCacheManager& ordered() const {
    if (followsTorch) cache->setStream(currentStream(cache->layout().memory));
    return *cache;
  }
};

class SequenceHandle {
 public:
  SequenceHandle(Manager manager, Sequence sequence) : manager_(std::move(manager)), sequence_(std::move(sequence)) {}

  /// A copy, so that release() on another thread cannot destroy the sequence during a call.
  ProcessLocal<Sequence> held() const {
    if (!sequence_) throw Error(ErrorCode::InvalidArgument, "the sequence was released");
    return *sequence_;
  }

  ProcessLocal<Sequence> ordered() const {
    manager_.ordered();
    return held();
  }

  /// Calls a method of the sequence without the GIL.
  template <class Method, class... Arguments>
  auto change(Method method, Arguments... arguments) const {
    return withoutGil(method, *ordered(), arguments...);
  }

  SequenceHandle fork() const { return {manager_, change(&Sequence::fork)}; }

  void release() { sequence_.reset(); }

 private:
  Manager manager_;
  std::optional<ProcessLocal<Sequence>> sequence_;
};

nb::bytes fromDigest(TokenDigest const& digest) { return nb::bytes(digest.data(), digest.size()); }

TokenDigest toDigest(nb::bytes const& bytes) {
  TokenDigest digest{};
  if (bytes.size() != digest.size()) {
    detail::fail(ErrorCode::InvalidArgument, "token_digest has {} bytes, where digest_tokens() gives {}", bytes.size(),
                 digest.size());
  }
  std::memcpy(digest.data(), bytes.data(), digest.size());
  return digest;
}

void bindBlocks(nb::module_& module) {
  module.attr("NO_BLOCK") = kNoBlock;
  module.def(
      "hash_tokens", [](nb::handle tokens) { return hashTokens(toTokens(tokens)); }, "tokens"_a,
      "For Blocks.token_hash. It is the same on every machine and in every release.");
  module.def(
      "digest_tokens", [](nb::handle tokens) { return fromDigest(digestTokens(toTokens(tokens))); }, "tokens"_a,
      "For Blocks.token_digest: SHA-256 of the ids as little-endian 32-bit words.");

  nb::class_<BlockTable>(module, "BlockTable", "The blocks of one group, in token order.")
      .def(nb::init<std::vector<BlockId>, std::uint32_t, Tokens>(), "ids"_a, nb::kw_only(), "first_block"_a = 0,
           "tokens"_a = 0)
      .def_ro("ids", &BlockTable::ids)
      .def_ro("first_block", &BlockTable::firstBlock)
      .def_ro("tokens", &BlockTable::tokens);

  nb::class_<Blocks>(module, "Blocks", "One request's cache on one rank.")
      .def(
          "__init__",
          [](Blocks* self, Tokens tokens, nb::typed<nb::iterable, nb::object> const& tables, Tokens cachedTokens,
             std::string salt, std::optional<std::uint64_t> tokenHash, std::optional<nb::bytes> const& tokenDigest,
             std::string inputKey) {
            Blocks blocks{.tokens = tokens,
                          .cachedTokens = cachedTokens,
                          .salt = std::move(salt),
                          .tokenHash = tokenHash,
                          .inputKey = std::move(inputKey)};
            if (tokenDigest) blocks.tokenDigest = toDigest(*tokenDigest);
            for (auto const table : tables) {
              blocks.tables.push_back(nb::isinstance<BlockTable>(table) ? nb::cast<BlockTable>(table)
                                                                        : BlockTable{toIds(table, "a block table")});
            }
            new (self) Blocks(std::move(blocks));
          },
          "tokens"_a, "tables"_a, nb::kw_only(), "cached_tokens"_a = 0, "salt"_a = "", "token_hash"_a = nb::none(),
          "token_digest"_a = nb::none(), "input_key"_a = "", "`tables` has, for each group, a BlockTable or its ids.")
      .def_ro("tokens", &Blocks::tokens)
      .def_ro("tables", &Blocks::tables)
      .def_ro("cached_tokens", &Blocks::cachedTokens)
      .def_ro("salt", &Blocks::salt)
      .def_ro("token_hash", &Blocks::tokenHash)
      .def_prop_ro("token_digest",
                   [](Blocks const& self) {
                     return self.tokenDigest ? std::optional(fromDigest(*self.tokenDigest)) : std::nullopt;
                   })
      .def_ro("input_key", &Blocks::inputKey);
}

void bindStats(nb::module_& module) {
  nb::class_<CacheCapacity>(module, "CacheCapacity")
      .def_ro("tokens", &CacheCapacity::tokens)
      .def_ro("pool_bytes", &CacheCapacity::poolBytes)
      .def_ro("staging_bytes", &CacheCapacity::stagingBytes)
      .def_ro("blocks", &CacheCapacity::blocks);

  nb::class_<BlockCounts>(module, "BlockCounts", "total = free + cached + used + pinned.")
      .def_ro("total", &BlockCounts::total)
      .def_ro("free", &BlockCounts::free)
      .def_ro("cached", &BlockCounts::cached)
      .def_ro("used", &BlockCounts::used)
      .def_ro("pinned", &BlockCounts::pinned);

  nb::class_<CacheStats>(module, "CacheStats")
      .def_ro("blocks", &CacheStats::blocks)
      .def_ro("groups", &CacheStats::groups)
      .def_ro("host_tier", &CacheStats::hostTier)
      .def_ro("sequences", &CacheStats::sequences)
      .def_ro("prefix_queries", &CacheStats::prefixQueries)
      .def_ro("prefix_hits", &CacheStats::prefixHits)
      .def_ro("queried_tokens", &CacheStats::queriedTokens)
      .def_ro("reused_tokens", &CacheStats::reusedTokens)
      .def_ro("evictions", &CacheStats::evictions)
      .def_ro("restored_blocks", &CacheStats::restoredBlocks)
      .def_ro("copied_blocks", &CacheStats::copiedBlocks);
}

void bindSequence(nb::module_& module) {
  using Self = SequenceHandle;
  nb::class_<Self>(module, "Sequence", "Owns one request's blocks until it is released or collected.")
      .def_prop_ro("tokens", [](Self const& self) { return self.held()->tokens(); })
      .def_prop_ro(
          "computed_tokens", [](Self const& self) { return self.held()->computedTokens(); },
          "The prefix whose blocks may be shared, and must not be written.")
      .def_prop_ro(
          "cached_tokens", [](Self const& self) { return self.held()->cachedTokens(); },
          "The prefix that was reused when the sequence was allocated.")
      .def("tables", [](Self const& self) { return self.held()->tables(); })
      .def(
          "blocks",
          [](Self const& self) {
            auto blocks = self.held()->blocks();
            if (blocks.pin) blocks.pin = leakIfForked(std::move(blocks.pin));
            return blocks;
          },
          "For an offer or a fetch. The blocks stay pinned while the result, or a transfer of it, lives.")
      .def(
          "mark_computed",
          [](Self const& self, std::optional<Tokens> tokens) { self.change(&Sequence::markComputed, tokens); },
          "tokens"_a = nb::none(), "Says that the model has run over the leading tokens, which makes them reusable.")
      .def(
          "mark_filled", [](Self const& self) { self.change(&Sequence::markFilled); },
          "The same for a cache that was copied in, whose window groups hold only the tokens that they keep.")
      .def(
          "reserve", [](Self const& self, Tokens tokens) { self.change(&Sequence::reserve, tokens); }, "tokens"_a,
          "Gives window groups the blocks to compute the leading tokens.")
      .def(
          "append",
          [](Self const& self, nb::handle tokens) {
            auto const sequence = self.ordered();
            withTokens(tokens, [&](auto added) { sequence->append(added); });
          },
          "tokens"_a, "Adds token ids, or a number of unknown tokens, and blocks to compute them in.")
      .def(
          "truncate", [](Self const& self, Tokens tokens) { self.change(&Sequence::truncate, tokens); }, "tokens"_a)
      .def("fork", &Self::fork, "A second sequence with the same contents.")
      .def("release", &Self::release, "Gives the blocks back. It is safe to repeat.")
      .def("__enter__", [](nb::handle_t<Self> self) { return self; })
      .def(
          "__exit__", [](Self& self, nb::args const& /*args*/) { self.release(); },
          nb::sig("def __exit__(self, *exception: object) -> None"));
}

void bindManager(nb::module_& module) {
  [[maybe_unused]] nb::class_<Prefixes> const prefixes(module, "Prefixes",
                                                       "A cache's prefixes, for Transceiver.serve_prefixes.");
  nb::class_<Manager>(module, "KvCacheManager", "One rank's paged cache, in memory that other processes can map.")
      .def(
          "__init__",
          [](Manager* self, CacheSpec const& spec, nb::kwargs const& given) {
            auto const options = toCacheOptions(given);
            auto const followsTorch = options.memory.isCuda() && given.attr("get")("stream").is_none();
            ReleasedGil const released;
            new (self) Manager{ProcessLocal(KvCacheManager(spec, options)), followsTorch};
          },
          "spec"_a, "options"_a,
          nb::sig("def __init__(self, spec: CacheSpec, "
                  "**options: typing_extensions.Unpack[kvferry._options.KvCacheOptions]) -> None"))
      .def_static(
          "capacity_for",
          [](CacheSpec const& spec, nb::kwargs const& given) {
            return KvCacheManager::capacityFor(spec, toCacheOptions(given));
          },
          "spec"_a, "options"_a,
          nb::sig("def capacity_for(spec: CacheSpec, "
                  "**options: typing_extensions.Unpack[kvferry._options.KvCacheOptions]) -> CacheCapacity"),
          "What `capacity` would be. Allocates nothing.")
      .def_prop_ro("capacity", [](Manager const& self) { return self.cache->capacity(); })
      .def_prop_ro("layout", [](Manager const& self) { return self.cache->layout(); })
      .def(
          "allocate",
          [](Manager const& self, nb::handle tokens, nb::kwargs const& given) {
            auto const options = toSequenceOptions(given);
            auto& cache = self.ordered();
            return SequenceHandle(self, withTokens(tokens, [&](auto ids) { return cache.allocate(ids, options); }));
          },
          "tokens"_a, "options"_a,
          nb::sig("def allocate(self, tokens: object, "
                  "**options: typing_extensions.Unpack[kvferry._options.SequenceOptions]) -> Sequence"),
          "Blocks for a prompt's token ids, reusing its longest cached prefix, or for a number of unknown tokens.")
      .def(
          "cached_tokens",
          [](Manager const& self, nb::handle tokens, nb::kwargs const& given) {
            return self.cache->cachedTokens(toTokens(tokens), toSequenceOptions(given));
          },
          "tokens"_a, "options"_a,
          nb::sig("def cached_tokens(self, tokens: object, "
                  "**options: typing_extensions.Unpack[kvferry._options.SequenceOptions]) -> int"),
          "The prefix that allocate() would reuse now.")
      .def("prefixes", [](Manager const& self) { return Prefixes{ProcessLocal(self.ordered().prefixes())}; })
      .def("clear_prefixes", [](Manager const& self) { self.cache->clearPrefixes(); })
      .def("stats", [](Manager const& self) { return self.cache->stats(); });
}

}  // namespace

void bindCache(nb::module_& module) {
  bindBlocks(module);
  bindStats(module);
  bindSequence(module);
  bindManager(module);
}

}  // namespace kvferry::python
