#include "api/metrics.hpp"

#include <fmt/format.h>

#include "api/views.hpp"
#include "kvferry/version.hpp"

namespace kvferry::server {
namespace {

using Labels = std::initializer_list<std::pair<std::string_view, std::string_view>>;

class Exposition {
 public:
  /// A name that ends in _total is a counter's.
  Exposition& family(std::string_view name, std::string_view help) {
    name_ = name;
    text_ += fmt::format("# HELP kvferry_{0} {1}\n# TYPE kvferry_{0} {2}\n", name, help,
                         name.ends_with("_total") ? "counter" : "gauge");
    return *this;
  }

  template <class Number>
  Exposition& sample(Number value, Labels labels = {}) {
    text_ += fmt::format("kvferry_{}", name_);
    char separator = '{';
    for (auto const& [label, content] : labels) {
      // Of printable text, {:?} escapes only quotes and backslashes, as Prometheus wants.
      text_ += fmt::format("{}{}={:?}", std::exchange(separator, ','), label, detail::printable(content));
    }
    text_ += fmt::format("{} {}\n", labels.size() > 0 ? "}" : "", value);
    return *this;
  }

  std::string take() { return std::move(text_); }

 private:
  std::string_view name_;
  std::string text_;
};

std::uint64_t failures(TransferCounters const& counters, ErrorCode code) {
  auto const found = counters.failed.find(code);
  return found != counters.failed.end() ? found->second : 0;
}

void addTransfers(Exposition& out, Status const& status) {
  auto const eachKind = [&](std::string_view name, std::string_view help, auto&& add) {
    out.family(name, help);
    add("offer", status.offers);
    add("fetch", status.fetches);
  };
  eachKind("transfers_succeeded_total", "Transfers that succeeded.",
           [&](auto kind, auto const& counters) { out.sample(counters.succeeded, {{"kind", kind}}); });
  // Every code is listed from the start, since Prometheus sees no increase in a series that first appears at 1.
  eachKind("transfers_failed_total", "Transfers that failed, by error code.", [&](auto kind, auto const& counters) {
    for (int i = 0; i <= static_cast<int>(ErrorCode::Internal); ++i) {
      auto const code = static_cast<ErrorCode>(i);
      out.sample(failures(counters, code), {{"kind", kind}, {"code", toString(code)}});
    }
  });
  eachKind("transfer_bytes_total", "Bytes moved.",
           [&](auto kind, auto const& counters) { out.sample(counters.bytes, {{"kind", kind}}); });
  eachKind("transfer_wire_bytes_total", "What those bytes came to after compression.",
           [&](auto kind, auto const& counters) { out.sample(counters.wireBytes, {{"kind", kind}}); });
  eachKind("transfer_phase_seconds_total", "Time of ended transfers, before and after bytes began to move.",
           [&](auto kind, auto const& counters) {
             out.sample(toSeconds(counters.waiting), {{"kind", kind}, {"phase", "waiting"}});
             out.sample(toSeconds(counters.moving), {{"kind", kind}, {"phase", "moving"}});
           });
  out.family("transfer_skipped_bytes_total", "Bytes not fetched because they were cached.")
      .sample(status.fetches.skippedBytes);
  out.family("lease_expiries_total", "Offers whose lease ran out.")
      .sample(failures(status.offers, ErrorCode::LeaseExpired));

  out.family("stage_seconds_total", "Time in each stage, summed over chunks.");
  for (auto const stage : {Stage::Pack, Stage::Wire, Stage::Unpack, Stage::Copy}) {
    auto const found = status.stageTime.find(stage);
    out.sample(found != status.stageTime.end() ? toSeconds(found->second) : 0.0, {{"stage", toString(stage)}});
  }
  out.family("transfers_active", "Transfers that have not ended.");
  for (auto const kind : {TransferKind::Offer, TransferKind::Fetch}) {
    out.sample(std::ranges::count(status.transfers, kind, &TransferStatus::kind), {{"kind", toString(kind)}});
  }

  std::map<std::pair<Path, Link>, unsigned> peers;
  for (auto const& peer : status.peers) ++peers[{peer.route.path, peer.route.link}];
  out.family("peers", "Connections to peers, by route.");
  for (auto const& [route, count] : peers)
    out.sample(count, {{"path", toString(route.first)}, {"link", toString(route.second)}});
}

void addLookups(Exposition& out, Status const& status) {
  auto const sides = {std::pair{"asked", status.lookupsAsked}, std::pair{"served", status.lookupsServed}};
  out.family("lookups_total", "Look-ups of prefixes, by this rank and for peers.");
  for (auto const& [side, counters] : sides) {
    out.sample(counters.hits, {{"side", side}, {"result", "hit"}})
        .sample(counters.misses, {{"side", side}, {"result", "miss"}});
  }
  out.family("lookup_tokens_total", "Tokens that those look-ups found.");
  for (auto const& [side, counters] : sides) out.sample(counters.tokens, {{"side", side}});
}

void addStaging(Exposition& out, StagingStatus const& staging) {
  out.family("staging_allocated_bytes", "Staging memory, the fallback included.").sample(staging.allocatedBytes);
  out.family("staging_used_bytes", "Staging memory in use.").sample(staging.usedBytes);
  out.family("staging_limit_bytes", "What staging memory can grow to.").sample(staging.limitBytes);
  out.family("staging_fallback_bytes", "Memory of the fallback pool.").sample(staging.fallbackBytes);
  out.family("staging_fallback_uses_total", "Chunks that went through the fallback pool.").sample(staging.fallbackUses);
}

void addCache(Exposition& out, CacheStats const& stats) {
  out.family("blocks", "Blocks of the pool, by state.")
      .sample(stats.blocks.free, {{"state", "free"}})
      .sample(stats.blocks.cached, {{"state", "cached"}})
      .sample(stats.blocks.used, {{"state", "used"}})
      .sample(stats.blocks.pinned, {{"state", "pinned"}});
  out.family("prefix_queries_total", "Sequences allocated from token ids.").sample(stats.prefixQueries);
  out.family("prefix_hits_total", "Sequences that reused a prefix.").sample(stats.prefixHits);
  out.family("prefix_queried_tokens_total", "Tokens looked up.").sample(stats.queriedTokens);
  out.family("prefix_reused_tokens_total", "Tokens found cached.").sample(stats.reusedTokens);
  out.family("prefix_evictions_total", "Cached blocks that left the pool.").sample(stats.evictions);
}

void addServer(Exposition& out, Service const& service) {
  auto const& options = service.options();
  out.family("info", "What this server is.")
      .sample(1, {{"version", version()},
                  {"role", toString(options.role)},
                  {"model", options.spec.model},
                  {"revision", options.spec.revision},
                  {"rank", std::to_string(options.cache.rank)}});
  out.family("draining", "1 once the server is draining.").sample(service.draining() ? 1 : 0);
  out.family("directory_connected", "1 while this rank's entries reach a directory.")
      .sample(service.directory() != nullptr && service.directory()->isConnected() ? 1 : 0);
  out.family("sequences", "Sequences that exist.").sample(service.entries().size());
  out.family("attachments", "Clients that are attached.").sample(service.attachments());
  out.family("sequences_reclaimed_total", "Sequences that the server deleted for their clients.")
      .sample(service.counters().expired, {{"reason", "expired"}})
      .sample(service.counters().orphaned, {{"reason", "detached"}});
}

}  // namespace

Response describeMetrics(Service& service) {
  Exposition out;
  auto const status = service.status();
  addServer(out, service);
  addTransfers(out, status);
  addLookups(out, status);
  addStaging(out, status.staging);
  addCache(out, service.cache().stats());
  return {.body = out.take(), .contentType = "text/plain; version=0.0.4; charset=utf-8"};
}

}  // namespace kvferry::server
