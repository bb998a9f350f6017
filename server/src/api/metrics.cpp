#include "api/metrics.hpp"

#include <fmt/format.h>
#include <prometheus/text_serializer.h>

#include "api/views.hpp"
#include "kvferry/version.hpp"

namespace kvferry::server {
namespace {

using Labels = std::initializer_list<std::pair<std::string_view, std::string_view>>;

/// Most figures are counted elsewhere, so each scrape builds its families afresh, and there is no registry.
class Exposition {
 public:
  /// A name that ends in _total is a counter's.
  Exposition& family(std::string_view name, std::string_view help) {
    auto const type = name.ends_with("_total") ? prometheus::MetricType::Counter : prometheus::MetricType::Gauge;
    families_.push_back({.name = fmt::format("kvferry_{}", name), .help = std::string(help), .type = type});
    return *this;
  }

  template <class Number>
  Exposition& sample(Number value, Labels labels = {}) {
    prometheus::ClientMetric metric;
    metric.counter.value = metric.gauge.value = static_cast<double>(value);
    return add(std::move(metric), labels);
  }

  Exposition& histogram(prometheus::Histogram const& observed, Labels labels = {}) {
    families_.back().type = prometheus::MetricType::Histogram;
    return add(observed.Collect(), labels);
  }

  std::string text() const { return prometheus::TextSerializer().Serialize(families_); }

 private:
  Exposition& add(prometheus::ClientMetric metric, Labels labels) {
    for (auto const& [label, content] : labels)
      metric.label.push_back({std::string(label), detail::printable(content)});
    families_.back().metric.push_back(std::move(metric));
    return *this;
  }

  std::vector<prometheus::MetricFamily> families_;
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
  eachKind("transfer_wire_bytes_total", "Bytes of successful transfers after compression.",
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
  auto const kinds = {std::pair{"asked", status.lookupsAsked}, std::pair{"served", status.lookupsServed}};
  out.family("lookups_total", "Look-ups of prefixes, by this rank and for peers.");
  for (auto const& [kind, counters] : kinds) {
    out.sample(counters.hits, {{"kind", kind}, {"result", "hit"}})
        .sample(counters.misses, {{"kind", kind}, {"result", "miss"}});
  }
  out.family("lookup_tokens_total", "Tokens of the prefixes that look-ups found.");
  for (auto const& [kind, counters] : kinds) out.sample(counters.tokens, {{"kind", kind}});
}

void addTimings(Exposition& out, Timings const& timings) {
  auto const addPhases = [&](std::string const& kind, Timings::Phases const& phases) {
    out.family(kind + "_seconds", fmt::format("Time of each {} that succeeded, from the call to the end.", kind))
        .histogram(phases.whole);
    out.family(kind + "_phase_seconds",
               fmt::format("Time of each {} that succeeded, before and after bytes began to move.", kind))
        .histogram(phases.waiting, {{"phase", "waiting"}})
        .histogram(phases.moving, {{"phase", "moving"}});
  };
  addPhases("offer", timings.offers);
  addPhases("fetch", timings.fetches);
  out.family("lookup_seconds", "Time of each look-up that this rank asked.").histogram(timings.lookups);

  out.family("link_wire_bytes_total", "Bytes that successful fetches took over each link, after compression.");
  for (auto const& [link, use] : timings.links) out.sample(use.wireBytes, {{"link", toString(link)}});
  out.family("link_busy_seconds_total", "Time during which at least one successful fetch was moving on each link.");
  for (auto const& [link, use] : timings.links) out.sample(toSeconds(use.busy.total()), {{"link", toString(link)}});
}

/// A GPU cache's limit covers slots on the GPU and pinned ones. Chunks wait in one kind or the other, depending on the
/// link, so staging is full when as much is in use as one kind holds.
double stagingUsedRatio(StagingStatus const& staging, detail::ServerOptions const& options) {
  if (staging.usedBytes == 0) return 0;
  auto const limit = stagingLimit(options.spec, options.cache.memory, options.transceiver);
  auto const share = static_cast<double>(std::max(limit.hostBytes, limit.gpuBytes)) /
                     static_cast<double>(limit.hostBytes + limit.gpuBytes);
  return std::min(1.0, static_cast<double>(staging.usedBytes) / (share * static_cast<double>(staging.limitBytes)));
}

void addStaging(Exposition& out, StagingStatus const& staging, detail::ServerOptions const& options) {
  out.family("staging_allocated_bytes", "Staging memory, the fallback included.").sample(staging.allocatedBytes);
  out.family("staging_used_bytes", "Staging memory in use.").sample(staging.usedBytes);
  out.family("staging_used_ratio", "How full staging is, from 0 to 1.").sample(stagingUsedRatio(staging, options));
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
  if (auto const* const directory = service.directory()) {
    out.family("directory_connected", "1 while this rank's entries reach its directory.")
        .sample(directory->isConnected() ? 1 : 0);
  }
  out.family("sequences", "Sequences that exist.").sample(service.entries().size());
  out.family("attachments", "Clients that are attached.").sample(service.attachments());
  out.family("sequences_reclaimed_total", "Sequences that the server deleted for their clients.")
      .sample(service.counters().expired, {{"reason", "expired"}})
      .sample(service.counters().orphaned, {{"reason", "detached"}});
}

}  // namespace

Response describeMetrics(Service& service) {
  Exposition out;
  auto const status = service.transceiver().status();
  addServer(out, service);
  addTransfers(out, status);
  addLookups(out, status);
  addTimings(out, service.timings());
  addStaging(out, status.staging, service.options());
  addCache(out, service.cache().stats());
  return {.body = out.text(), .contentType = "text/plain; version=0.0.4; charset=utf-8"};
}

}  // namespace kvferry::server
