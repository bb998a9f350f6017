// Whose bytes a sequence holds, and for how long.

#include "kvferry/client.hpp"
#include "server/serve.hpp"

namespace kvferry::test {
namespace {

using namespace std::chrono_literals;

double expiries(Serve const& server) { return server.metric(R"(sequences_reclaimed_total{reason="expired"})"); }

/// Lets an earlier sequence's ttl of up to `ttl` run out, by watching a failed fetch, which has no blocks, expire.
void outlast(Serve const& server, std::string const& ttl) {
  auto const before = expiries(server);
  auto const ticket = server.post("/v1/tickets", {{"num_tokens", 1}})["ticket"];
  server.post("/v1/fetches", {{"tickets", {ticket}}, {"timeout", "1ms"}, {"ttl", ttl}});
  ASSERT_TRUE(eventually([&] { return expiries(server) > before; }));
}

TEST(Expiry, WaitsForTheEnginesThatMayBeUsingTheBlocks) {
  Serve const server({"--sequence-ttl", "50ms", "--cache-tokens", "112"});
  std::optional engine(server.attachEngine());
  Client scheduler(server.url);
  scheduler.allocate(32);
  scheduler.allocate(32, {.ttl = 20ms});
  Client owner(server.url);
  owner.attach();
  owner.allocate(32, {.ttl = 20ms});
  outlast(server, "200ms");
  EXPECT_EQ(server.get("/v1/status")["blocks"]["used"], 6);
  EXPECT_TRUE(throws(ErrorCode::OutOfMemory, {}, [&] { scheduler.allocate(32); }));

  engine.reset();
  owner.detach();
  EXPECT_TRUE(server.holdsNothing());
}

TEST(Expiry, WaitsForAnEnginesSuccessorToo) {
  Serve const server;
  std::optional first(server.attachEngine());
  server.post("/v1/sequences", {{"num_tokens", 48}, {"ttl", "20ms"}});
  outlast(server, "100ms");

  std::optional second(server.attachEngine());
  first.reset();
  outlast(server, "1200ms");
  EXPECT_EQ(server.get("/v1/status")["blocks"]["used"], 3);
  second.reset();
  EXPECT_TRUE(server.holdsNothing());
}

TEST(Unwritten, BlocksCannotBeMarkedReadOfferedOrReused) {
  Serve const server({"--cache-tokens", "128", "--drain-timeout", "0"});
  server.call("DELETE", server.fill({{"num_tokens", 128}, {"salt", "a"}}, shardOf(1, 128)));
  // An engine that left before the sequence was made cannot have written it.
  server.attachEngine();
  ASSERT_TRUE(eventually([&] { return server.get("/v1/status")["attachments"] == 0; }));

  json const request{{"tokens", prompt(64)}, {"salt", "b"}};
  auto const sequence = server.post("/v1/sequences", request);
  auto const path = pathOf(sequence);
  auto const broken = headerOf("PUT", path + "/kv", "Transfer-Encoding: chunked") + chunked(shardOf(2, 32));
  EXPECT_EQ(sendRaw(server, broken).status, 400);
  EXPECT_TRUE(server.call("POST", path + "/offer").is(409, "invalid_argument", "not ready"));

  auto const ticket = server.post(path + "/offer", {{"streaming", true}})["ticket"];
  for (auto const* mark : {"", R"({"num_tokens": 32})", R"({"layers": [0, 1]})"}) {
    EXPECT_TRUE(server.call("POST", path + "/ready", mark).is(409, "invalid_argument", "nothing has written")) << mark;
  }
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"nothing has written"},
                     [&] { Client(server.url).markReady(sequence["id"]); }));
  EXPECT_TRUE(server.call("GET", path + "/kv").is(409, "invalid_argument", "not ready"));

  auto fetch = request;
  fetch.update({{"tickets", {ticket}}, {"timeout", "200ms"}});
  auto const fetched = server.fetch(fetch);
  EXPECT_EQ(fetched["error"]["code"], "timeout");
  EXPECT_EQ(fetched["bytes"], 0);
  EXPECT_EQ(server.post("/v1/sequences", request)["cached_tokens"], 0);
}

TEST(Unwritten, BlocksOfAFetchCannotBeMarkedOrOfferedEvenWithAnEngine) {
  Serve const server({"--drain-timeout", "0"});
  auto const engine = server.attachEngine();
  auto const ticket = server.post("/v1/tickets", {{"num_tokens", 40}})["ticket"];
  auto const path = pathOf(server.post("/v1/fetches", {{"tickets", {ticket}}, {"tokens", prompt(40)}}));
  EXPECT_TRUE(server.call("POST", path + "/ready").is(409, "invalid_argument", "receiving"));
  EXPECT_TRUE(server.call("POST", path + "/offer", R"({"streaming": true})").is(409, "invalid_argument", "receiving"));
  EXPECT_TRUE(server.call("GET", path + "/kv").is(409, "invalid_argument", "receiving"));
  server.call("DELETE", path);
  EXPECT_EQ(server.post("/v1/sequences", {{"tokens", prompt(40)}})["cached_tokens"], 0);
}

TEST(Unwritten, WhatAnEngineWroteBeforeItLeftCanStillBeMarked) {
  Serve const server;
  auto const path = pathOf(server.post("/v1/sequences", {{"num_tokens", 40}}));
  server.attachEngine();
  ASSERT_TRUE(eventually([&] { return server.get("/v1/status")["attachments"] == 0; }));
  EXPECT_EQ(server.post(path + "/ready")["state"], "ready");
}

/// Gives the fetched sequence, and how much of the same request the generation server has cached afterwards.
std::pair<json, int> moveWith(json const& offered, json const& asked) {
  Serve const context({"--drain-timeout", "0"});
  Serve const generation;
  auto fetch = asked;
  fetch["tickets"] = json::array({context.post(context.fill(offered, shardOf(1, 40)) + "/offer")["ticket"]});
  auto const fetched = generation.fetch(fetch);
  auto const outcome = Client(generation.url).wait(fetched["id"], 0s).fetch.value();
  EXPECT_EQ(json(outcome.vouched), fetched["fetch"]["vouched"]);
  generation.call("DELETE", pathOf(fetched));
  return {fetched, generation.post("/v1/sequences", asked)["cached_tokens"]};
}

TEST(OtherInput, OnlyBytesThatTheSenderVouchedForBecomeAPrefix) {
  json const withIds{{"tokens", prompt(40)}, {"input_key", "image"}};
  auto const [vouched, kept] = moveWith(withIds, withIds);
  EXPECT_EQ(vouched["fetch"]["vouched"], true);
  EXPECT_EQ(kept, 32);

  auto const [unvouched, notKept] = moveWith({{"num_tokens", 40}, {"input_key", "image"}}, withIds);
  EXPECT_EQ(unvouched["state"], "ready");
  EXPECT_EQ(unvouched["fetch"]["vouched"], false);
  EXPECT_EQ(notKept, 0);
}

TEST(OtherInput, AnInputKeyIsComparedWithOrWithoutTokenIds) {
  for (auto const& [offered, asked] : std::vector<std::pair<json, json>>{
           {{{"num_tokens", 40}, {"input_key", "cat"}}, {{"num_tokens", 40}, {"input_key", "dog"}}},
           {{{"num_tokens", 40}, {"input_key", "cat"}}, {{"tokens", prompt(40)}}},
           {{{"tokens", prompt(40)}}, {{"num_tokens", 40}, {"input_key", "dog"}}},
           {{{"tokens", prompt(40)}, {"input_key", "cat"}}, {{"tokens", prompt(40)}, {"input_key", "dog"}}}}) {
    auto const [fetched, kept] = moveWith(offered, asked);
    EXPECT_EQ(fetched.value("/error/code"_json_pointer, ""), "mismatch") << offered << asked;
    EXPECT_EQ(kept, 0);
  }
}

TEST(OtherInput, TheClientPassesTheKeyOnAlsoWhenTheGenerationSideGoesFirst) {
  Serve const server({"--drain-timeout", "0"});
  Client client(server.url);
  auto const source = client.allocate(40, {.inputKey = "cat"});
  client.put(source.id, std::vector<std::byte>(source.kvBytes));
  for (std::string const key : {"cat", "dog"}) {
    auto const fetch = client.fetch({key, 40, {client.descriptor()}}, {.sequence = {.inputKey = key}});
    client.offer(source.id, {.transfer = key});
    EXPECT_EQ(client.wait(fetch.id, 25s).state, key == "cat" ? SequenceState::Ready : SequenceState::Failed);
  }
}

}  // namespace
}  // namespace kvferry::test
