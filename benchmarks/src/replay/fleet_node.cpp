#include "replay/fleet_node.hpp"

#include <nlohmann/json.hpp>
#include <thread>

#include "kvferry/detail/fail.hpp"

namespace kvferry::benchmarks {
namespace {

/// Long, so that a busy machine does not change what is reused.
constexpr Duration kPatienceWithAPeer = std::chrono::seconds(10);

}  // namespace

TokenSources& TokenSources::operator+=(TokenSources const& other) {
  requests += other.requests;
  local += other.local;
  fetched += other.fetched;
  computed += other.computed;
  failedFetches += other.failedFetches;
  checkedBytes += other.checkedBytes;
  wrongBytes += other.wrongBytes;
  return *this;
}

FleetNode::FleetNode(Topology const& topology, std::uint32_t blockSize, std::vector<std::string> const& flags)
    : topology_(topology), blockSize_(blockSize) {
  for (Rank rank = 0; rank < topology.ranks(); ++rank) {
    auto own = flags;
    own.insert(own.end(), {"--parallel=" + topology.toString(), fmt::format("--rank={}", rank),
                           fmt::format("--block-size={}", blockSize)});
    servers_.emplace_back(fmt::format("the server of rank {} of {}", rank, topology.toString()), std::move(own));
  }
  for (auto& server : servers_) {
    descriptors_.push_back(
        ranks_.emplace_back(EngineRank{Client(server.awaitUrl(std::chrono::minutes(5)))}).client.descriptor());
  }
}

void FleetNode::awaitDirectory() {
  auto const deadline = Clock::now() + kPatienceWithAPeer;
  for (auto& rank : ranks_) {
    while (!nlohmann::json::parse(rank.client.request("GET", "/v1/status")).value("directory_connected", false)) {
      if (Clock::now() >= deadline)
        detail::fail(ErrorCode::Unreachable, "the servers cannot use the directory, and their reason is on stderr");
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }
}

std::optional<Ticket> FleetNode::findPrefix(std::span<TokenId const> tokens, std::string const& salt,
                                            std::vector<std::vector<Descriptor>> const& peers) {
  std::optional<Ticket> best;
  for (auto const& peer : peers) {
    auto other =
        ranks_.front()
            .client.lookup(tokens, {.ranks = peer, .salt = salt, .onlyLonger = true, .timeout = kPatienceWithAPeer})
            .ticket;
    if (other && (!best || other->tokens > best->tokens)) best.swap(other);
    if (!other) continue;
    for (auto& rank : ranks_) rank.client.release(*other);
  }
  return best;
}

/// Leaves each rank with a sequence of the prefix, or none with any.
bool FleetNode::fetch(Ticket const& ticket, std::span<TokenId const> tokens, std::string const& salt) {
  Client::FetchOptions const options{.tokens = {tokens.data(), tokens.data() + ticket.tokens},
                                     .sequence = {.salt = salt},
                                     .timeout = kPatienceWithAPeer};
  for (auto& rank : ranks_) rank.sequence = rank.client.fetch(ticket, options);
  bool isWhole = true;
  for (auto& rank : ranks_)
    isWhole &= rank.client.wait(rank.sequence.id, 2 * kPatienceWithAPeer).state == SequenceState::Ready;
  if (isWhole) return true;
  ++totals_.failedFetches;
  for (auto& rank : ranks_) {
    rank.client.remove(rank.sequence.id);
    rank.client.release(ticket);
  }
  return false;
}

void FleetNode::serve(std::vector<TokenId> const& tokens, RequestContent const& content, std::string const& salt,
                      std::vector<std::vector<Descriptor>> const& peers) {
  // An engine computes the last token in any case.
  auto const ticket =
      tokens.size() > 1 ? findPrefix(std::span(tokens).first(tokens.size() - 1), salt, peers) : std::nullopt;
  bool const hasPrefix = ticket && fetch(*ticket, tokens, salt);

  Tokens local = tokens.size();
  for (auto& [client, pool, pattern, sequence] : ranks_) {
    sequence = hasPrefix ? client.append(sequence.id, std::span(tokens).subspan(ticket->tokens))
                         : client.allocate(tokens, {.salt = salt});
    local = std::min(local, sequence.cachedTokens);
    Blocks const blocks{.tokens = sequence.tokens, .tables = sequence.tables};
    pattern.write(RequestCells::of(pool, blocks, content, hasPrefix ? ticket->tokens : sequence.cachedTokens));
    client.markReady(sequence.id);

    auto const cells = RequestCells::of(pool, blocks, content);
    totals_.checkedBytes += pattern.bytesOf(cells);
    totals_.wrongBytes += pattern.countWrong(cells);
    client.remove(sequence.id);
  }
  auto const reused = hasPrefix ? ticket->tokens : local;
  totals_ += {.requests = 1, .local = local, .fetched = reused - local, .computed = tokens.size() - reused};
}

void FleetNode::kill() {
  for (auto& server : servers_) server.kill();
}

}  // namespace kvferry::benchmarks
