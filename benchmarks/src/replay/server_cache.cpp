#include <algorithm>
#include <map>
#include <thread>

#include "harness/servers.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"
#include "replay/rank_cache.hpp"

namespace kvferry::benchmarks {
namespace {

/// A layout with no memory, which is enough to list a request's cells.
Layout outlineOf(ServerInfo const& info) {
  Layout layout{.spec = info.spec, .topology = info.side.topology, .rank = info.rank};
  auto const shard = Shard::of(layout.spec, layout.topology, layout.rank);
  for (std::size_t g = 0; g < shard.groups.size(); ++g) {
    layout.groups.push_back(
        {.blockSize = info.side.blockSize,
         .blocks = INT32_MAX,
         .regions = std::vector<Region>(shard.groups[g].layers.size() * shard.groups[g].heads.size())});
  }
  return layout;
}

/// Moves `cells` to where they lie in the body of a PUT or a GET, and returns the pattern for that.
DataPattern patternOfBody(Layout layout, RequestCells& cells, std::span<std::byte> body,
                          std::shared_ptr<CacheValues> values) {
  auto const shard = Shard::of(layout.spec, layout.topology, layout.rank);
  Bytes offset = 0;
  for (auto layer = shard.layers.begin; layer < shard.layers.end; ++layer) {
    for (std::size_t g = 0; g < layout.groups.size(); ++g) {
      auto const& group = layout.spec.groups[g];
      auto const found = std::ranges::find(group.layers, layer);
      if (found == group.layers.end()) continue;
      auto const first = (found - group.layers.begin() - shard.groups[g].layers.begin) * group.parts.size();
      for (std::size_t part = 0; part < group.parts.size(); ++part) {
        Bytes const cell = group.parts[part].cellBytes;
        Bytes const head = cell * cells.groups[g].size();
        layout.groups[g].regions[first + part] = {body.data() + std::min(offset, body.size()), 0, head, cell};
        offset += head * shard.groups[g].heads[part].size();
      }
    }
  }
  if (offset != body.size()) {
    detail::fail(ErrorCode::Corrupt, "the server has {} bytes for a request that should have {}", body.size(), offset);
  }
  for (auto& tokens : cells.groups) {
    for (std::uint32_t i = 0; i < tokens.size(); ++i)
      tokens[i] = {tokens[i].key, tokens[i].index, 0, i, tokens[i].source};
  }
  return DataPattern(layout, std::move(values));
}

class ServerCache final : public RankCache {
 public:
  ServerCache(std::string const& url, ServerCacheOptions use, Workload const& workload)
      : workload_(workload),
        salt_(std::move(use.salt)),
        values_(std::move(use.values)),
        client_(url, use.client),
        layout_(outlineOf(ServerInfo::ask(client_))) {
    if (!use.attach) return;
    try {
      layout_ = client_.attach();
      pattern_.emplace(layout_, values_);
    } catch (Error const& error) {
      if (error.code() != ErrorCode::Unsupported) throw;
      detail::log(detail::LogLevel::Warning, "using PUT and GET for {}: {}", url, error.what());
    }
  }

  ~ServerCache() override {
    try {
      while (!held_.empty()) remove(held_.begin()->first);
    } catch (Error const& error) {
      detail::log(detail::LogLevel::Debug, "leaving sequences to expire: {}", error.what());
    }
  }

  void admit(std::size_t number) override {
    auto const ids = workload_.tokenIds(number);
    auto const options = allocateOptions(number);
    auto info = ids.empty() ? client_.allocate(tokensOf(number), options) : client_.allocate(ids, options);
    auto& held = held_[number] = {.info = std::move(info)};
    held.cells = cellsOf(number, pattern_ ? held.info.cachedTokens : 0);
  }

  void write(std::size_t number, Range layers) override {
    auto& held = held_.at(number);
    held.written = layers.end == layout_.spec.layers;
    if (pattern_) {
      pattern_->write(held.cells, layers);
      client_.markReady(held.info.id, {.layers = layers});
    } else if (held.written) {
      std::vector<std::byte> body(held.info.kvBytes);
      patternOfBody(layout_, held.cells, body, values_).write(held.cells);
      client_.put(held.info.id, body);
    }
  }

  Ticket offer(std::size_t number, std::string const& id) override {
    auto const& held = held_.at(number);
    if (!held.written && !pattern_) {
      detail::fail(ErrorCode::Unsupported, "--stream needs the context servers' pools, so run it on their host");
    }
    auto ticket = client_.offer(held.info.id, {.transfer = id, .lease = kLease, .streaming = !held.written});
    active_.emplace(number, TransferKind::Offer);
    return ticket;
  }

  void fetch(std::size_t number, Ticket const& ticket) override {
    Client::FetchOptions const options{
        .tokens = workload_.tokenIds(number), .sequence = allocateOptions(number), .timeout = kLease};
    auto info = client_.fetch(ticket, options);
    held_[number].info = std::move(info);
    active_.emplace(number, TransferKind::Fetch);
  }

  Bytes countWrong(std::size_t number) override {
    auto cells = cellsOf(number, 0);
    if (pattern_) return pattern_->countWrong(cells);
    auto body = client_.get(held_.at(number).info.id);
    return patternOfBody(layout_, cells, body, values_).countWrong(cells);
  }

  void release(Ticket const& ticket) override { client_.release(ticket); }

  /// Only the oldest transfers are asked about. An outcome carries its own times, so a late look distorts none.
  std::vector<Ended> poll(Duration timeout) override {
    if (active_.empty()) std::this_thread::sleep_for(timeout);
    std::vector<Ended> ended;
    for (; !active_.empty(); timeout = {}) {
      auto const [number, kind] = *active_.begin();
      auto const& id = held_.at(number).info.id;
      auto outcome =
          kind == TransferKind::Offer ? client_.waitForOffer(id, timeout).offer : client_.wait(id, timeout).fetch;
      if (!outcome) break;
      ended.push_back({number, std::move(*outcome)});
      active_.erase(number);
    }
    return ended;
  }

  void remove(std::size_t number) override { client_.remove(held_.extract(number).mapped().info.id); }
  StagingStatus staging() override { return ServerInfo::ask(client_).staging; }
  std::vector<TraceEvent> takeTrace() override { return takeServerTrace(client_); }

 private:
  static constexpr Duration kLease = std::chrono::minutes(5);

  struct ServerRequest {
    SequenceInfo info;
    RequestCells cells;  ///< Those to write.
    bool written = false;
  };

  Tokens tokensOf(std::size_t number) const { return workload_.requests[number].tokens; }

  Client::AllocateOptions allocateOptions(std::size_t number) const {
    return {.salt = salt_, .crossTokens = crossTokensFor(layout_.spec, tokensOf(number))};
  }

  RequestCells cellsOf(std::size_t number, Tokens skipTokens) const {
    Blocks blocks{.tokens = tokensOf(number), .tables = held_.at(number).info.tables};
    for (auto& table : blocks.tables) table.tokens = blocks.tokens;
    return RequestCells::of(layout_, blocks, workload_.content(number), skipTokens);
  }

  Workload const& workload_;
  std::string salt_;
  std::shared_ptr<CacheValues> values_;
  Client client_;
  Layout layout_;
  std::optional<DataPattern> pattern_;  ///< If attached.
  std::map<std::size_t, ServerRequest> held_;
  std::map<std::size_t, TransferKind> active_;
};

}  // namespace

std::unique_ptr<RankCache> makeServerCache(std::string const& url, ServerCacheOptions use, Workload const& workload) {
  return std::make_unique<ServerCache>(url, std::move(use), workload);
}

}  // namespace kvferry::benchmarks
