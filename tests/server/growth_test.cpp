// Sequences that are appended to, truncated and forked.

#include <future>

#include "kvferry/client.hpp"
#include "server/serve.hpp"
#include "support/files.hpp"

namespace kvferry::test {
namespace {

using namespace std::chrono_literals;

std::vector<TokenId> tokensFrom(Tokens begin, Tokens end) {
  auto tokens = prompt(end);
  tokens.erase(tokens.begin(), tokens.begin() + static_cast<std::ptrdiff_t>(begin));
  return tokens;
}

TEST(Growth, AnAnswerBecomesAPrefixAndEarlierOffersKeepTheirBytes) {
  Serve const server;
  auto const path = server.fill({{"tokens", prompt(20)}}, shardOf(1, 20));
  auto const ticket = server.post(path + "/offer")["ticket"];
  auto const grown = server.post(path + "/append", {{"tokens", tokensFrom(20, 50)}});
  EXPECT_EQ(grown["state"], "allocated");
  EXPECT_EQ(grown["kv_bytes"], shardOf(1, 50).size());
  EXPECT_TRUE(server.call("GET", path + "/kv").is(409, "invalid_argument", "not ready"));
  EXPECT_TRUE(server.call("PUT", path + "/kv?start_token=21", "x").is(400, "invalid_argument", "only 20"));
  EXPECT_EQ(server.call("PUT", path + "/kv?start_token=20", shardOf(1, 50, {}, 20)).status, 200);
  EXPECT_EQ(server.call("GET", path + "/kv").body, shardOf(1, 50));

  EXPECT_EQ(server.call("GET", pathOf(server.fetch({{"tickets", {ticket}}})) + "/kv").body, shardOf(1, 20));
  server.call("DELETE", path);
  EXPECT_EQ(server.post("/v1/sequences", {{"tokens", prompt(60)}})["cached_tokens"], 48);
}

TEST(Growth, APooledGroupsBodyHasTheCellsThatItsTokensFinish) {
  auto spec = CacheSpec::fromModel(kModel);
  spec.groups[0].tokensPerCell = 4;
  ScratchFile const file(spec.toJson());
  Serve const server({"--model", file.path()});
  auto const path = server.fill({{"tokens", prompt(22)}}, shardOf(1, 22, {}, 0, spec));
  EXPECT_EQ(server.post(path + "/append", {{"tokens", tokensFrom(22, 51)}})["kv_bytes"], shardOf(1, 12).size());
  EXPECT_EQ(server.call("PUT", path + "/kv?start_token=22", shardOf(1, 51, {}, 22, spec)).status, 200);
  EXPECT_EQ(server.call("GET", path + "/kv").body, shardOf(1, 51, {}, 0, spec));
}

TEST(Growth, AnEngineMarksWhatItDecodesAndDropsRejectedDrafts) {
  Serve const server;
  Client client(server.url);
  auto const id = client.allocate(prompt(15)).id;
  client.put(id, std::as_bytes(std::span<char const>(shardOf(1, 15))));
  auto const ticket = client.offer(id);
  client.append(id, tokensFrom(15, 19));
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"nothing has written"}, [&] { client.markReady(id); }));
  client.attach();
  EXPECT_EQ(client.markReady(id, {.tokens = 17}).state, SequenceState::Allocated);
  auto const kept = client.truncate(id, 17);
  EXPECT_EQ(kept.state, SequenceState::Ready);
  EXPECT_EQ(kept.tokens, 17U);
  EXPECT_EQ(client.append(id, 16).tables.at(0).ids.size(), 3U);
  EXPECT_EQ(client.markReady(id).state, SequenceState::Ready);
  EXPECT_EQ(client.allocate(prompt(40)).cachedTokens, 16U) << "tokens without ids became a prefix";
  client.release(ticket);
}

TEST(Growth, ForksAndTruncationNeverChangeAnotherSequence) {
  Serve const server;
  auto const parent = server.fill({{"tokens", prompt(40)}}, shardOf(1, 40));
  std::vector<std::future<json>> forks(4);
  for (auto& fork : forks) fork = std::async(std::launch::async, [&] { return server.post(parent + "/fork"); });
  for (auto& fork : forks) fork.wait();
  for (auto& fork : forks) {
    auto const child = pathOf(fork.get());
    EXPECT_EQ(server.post(child + "/truncate", {{"num_tokens", 20}})["state"], "ready");
    server.post(child + "/append", {{"tokens", {7, 7, 7}}});
    EXPECT_EQ(server.call("PUT", child + "/kv", shardOf(2, 23)).status, 200);
    EXPECT_EQ(server.call("GET", child + "/kv?start_token=20").body, shardOf(2, 23, {}, 20));
    server.post(child + "/truncate", {{"num_tokens", 20}});
    EXPECT_EQ(server.call("GET", child + "/kv").body, shardOf(1, 20));
    server.call("DELETE", child);
  }
  EXPECT_EQ(server.call("GET", parent + "/kv").body, shardOf(1, 40));
  server.call("DELETE", parent);
  EXPECT_TRUE(server.holdsNothing());
}

TEST(Growth, APutLeavesTheCrossBlocksThatAForkShares) {
  auto spec = CacheSpec::fromModel(kModel);
  auto cross = spec.groups.front();
  cross.name = "cross";
  cross.retention = Retention::Cross;
  spec.groups.push_back(cross);
  ScratchFile const model(spec.toJson());
  Serve const server({"--model", model.path()});
  auto const bytes = shardOf(1, 8, {}, 0, spec);
  auto const parent = server.fill({{"num_tokens", 8}, {"cross_tokens", 8}}, bytes);
  auto const child = server.post(pathOf(server.post(parent + "/fork")) + "/append", {{"num_tokens", 1}});
  EXPECT_EQ(server.call("PUT", pathOf(child) + "/kv", std::string(child["kv_bytes"].get<Bytes>(), 'x')).status, 200);
  EXPECT_EQ(server.call("GET", parent + "/kv").body, bytes);
}

TEST(Growth, StateThatAnEngineMayHaveAdvancedIsNotReadyAgainUnmarked) {
  auto spec = CacheSpec::fromModel(kModel);
  spec.groups.push_back({"state", {0, 1}, {{"ssm", 2, 64, "fp32"}}, Retention::State});
  ScratchFile const model(spec.toJson());
  Serve const server({"--model", model.path()});
  Client client(server.url);
  client.attach();
  auto const id = client.allocate(prompt(15)).id;
  client.markReady(id);
  client.append(id, 4);
  EXPECT_EQ(client.truncate(id, 15).state, SequenceState::Allocated);
  EXPECT_EQ(client.markReady(id).state, SequenceState::Ready);

  client.append(id, 4);
  client.markReady(id, {.layers = Range{0, 1}});
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"layer 0 is marked up to 19"}, [&] { client.truncate(id, 15); }));
  EXPECT_EQ(client.markReady(id).tokens, 19U);
}

TEST(Growth, ARepeatedAppendCountsOnce) {
  Serve const server;
  auto const path = server.fill({{"num_tokens", 8}}, shardOf(1, 8));
  std::vector<std::future<Reply>> tries(4);
  for (auto& each : tries) {
    each = std::async(std::launch::async, [&] {
      return server.call("POST", path + "/append", R"({"num_tokens": 2})", "Idempotency-Key: a\r\n");
    });
  }
  for (auto& each : tries) EXPECT_EQ(each.get().parsed()["num_tokens"], 10);
}

TEST(Growth, WhatIsRefusedChangesNothing) {
  Serve const server({"--cache-tokens", "64", "--drain-timeout", "0"});
  auto const path = server.fill({{"num_tokens", 8}}, shardOf(1, 8));
  EXPECT_TRUE(server.call("POST", path + "/append").is(400, "invalid_argument", "give `tokens`"));
  EXPECT_TRUE(server.call("POST", path + "/append", R"({"num_tokens": 100})").is(507, "out_of_memory"));
  EXPECT_TRUE(
      server.call("POST", path + "/truncate", R"({"num_tokens": 0})").is(400, "invalid_argument", "at least 1"));
  EXPECT_TRUE(server.call("POST", path + "/truncate", R"({"num_tokens": 9})").is(400, "invalid_argument", "of 8"));
  EXPECT_EQ(server.call("GET", path + "/kv").body, shardOf(1, 8));

  auto const unwritten = pathOf(server.post("/v1/sequences", {{"num_tokens", 8}}));
  EXPECT_TRUE(server.call("POST", unwritten + "/fork").is(409, "invalid_argument", "not ready"));
  server.post(unwritten + "/offer", {{"streaming", true}});
  EXPECT_TRUE(server.call("POST", unwritten + "/append", R"({"num_tokens": 1})").is(409, "invalid_argument", "offer"));
  auto const ticket = server.post("/v1/tickets", {{"num_tokens", 1}})["ticket"];
  auto const receiving = pathOf(server.post("/v1/fetches", {{"tickets", {ticket}}}));
  EXPECT_TRUE(
      server.call("POST", receiving + "/truncate", R"({"num_tokens": 1})").is(409, "invalid_argument", "receiving"));
}

}  // namespace
}  // namespace kvferry::test
