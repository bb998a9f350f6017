#include <fmt/core.h>

#include "kvferry/client.hpp"
#include "server/serve.hpp"

namespace kvferry::test {
namespace {

/// Begins a PUT, and returns once the server waits for its body.
RawSocket beginPut(Serve const& server, std::string const& path, std::size_t length) {
  RawSocket socket(server.port,
                   headerOf("PUT", path + "/kv", fmt::format("Expect: 100-continue\r\nContent-Length: {}", length)));
  EXPECT_EQ(socket.read("\r\n\r\n"), "HTTP/1.1 100 Continue\r\n\r\n");
  return socket;
}

TEST(BadInput, JsonIsRefusedByName) {
  Serve const server;
  std::vector<std::pair<std::string, std::string>> const cases{
      {"{", "not valid JSON"},
      {"{\"salt\": \"\xFF\"}", "not valid JSON"},
      {"[1]", "object"},
      {"", "`tokens` or `num_tokens`"},
      {std::string(100'000, '['), "nested"},
      {R"({"num_token": 1})", "did you mean 'num_tokens'"},
      {R"({"num_tokens": 0})", "at least 1"},
      {R"({"num_tokens": -1})", "whole number"},
      {R"({"num_tokens": 1.5})", "whole number"},
      {R"({"num_tokens": 18446744073709551615})", "whole number"},
      {R"({"num_tokens": 1e999})", "JSON"},
      {R"({"tokens": 5})", "num_tokens"},
      {R"({"tokens": []})", "one or more"},
      {R"({"tokens": [4294967296]})", "32-bit"},
      {R"({"tokens": [1, "2"]})", "32-bit"},
      {R"({"tokens": [1, [2]]})", "32-bit"},
      {R"({"tokens": {"tokens": 1}})", "32-bit"},
      {R"({"tokens": [1], "tokens": [2]})", "twice"},
      {R"({"salt": [)" + repeated("0,", 70'000) + "0]}", "more than 65792 values"},
      {R"({"salt": [)" + repeated("[],", 300) + "0]}", "more than 256 lists"},
      {R"({"tokens": [1], "num_tokens": 2})", "has 1"},
      {R"({"num_tokens": 1, "salt": 7})", "`salt`"},
      {R"({"num_tokens": 1, "ttl": "soon"})", "`ttl`"},
      {R"({"num_tokens": 1, "ttl": -1})", "`ttl`"}};
  for (auto const& [body, phrase] : cases) {
    EXPECT_TRUE(server.call("POST", "/v1/sequences", body).is(400, "invalid_argument", phrase)) << body.substr(0, 80);
  }
  auto const path = pathOf(server.post("/v1/sequences", {{"num_tokens", 5}, {"salt", nullptr}}));
  for (auto const* body :
       {R"({"layers": [0, 5]})", R"({"layers": [2, 2]})", R"({"num_tokens": 6})", R"({"payload": "a=b="})"}) {
    EXPECT_TRUE(server.call("POST", path + "/ready", body).is(400, "invalid_argument")) << body;
  }
  EXPECT_TRUE(
      server.call("POST", path + "/offer", R"({"streaming": true, "transfer": "a b"})").is(400, "invalid_argument"));
  for (auto const* query : {"?wait=soon", "?wait=2h", "?wiat=1s", "?until=done"}) {
    EXPECT_TRUE(server.call("GET", path + query).is(400, "invalid_argument")) << query;
  }
  server.call("DELETE", path);
  EXPECT_TRUE(server.holdsNothing());
}

TEST(BadInput, UnknownIdsRoutesAndMethods) {
  Serve const server;
  EXPECT_TRUE(server.call("GET", "/v1/sequences/nope").is(404, "not_found", "nope"));
  EXPECT_TRUE(server.call("PUT", "/v1/sequences/nope/kv", "x").is(404, "not_found"));
  EXPECT_TRUE(server.call("POST", "/v1/sequences/nope/offer").is(404, "not_found"));
  EXPECT_TRUE(server.call("POST", "/v1/sequences", R"({"num_tokens": 1, "attachment": "a"})").is(404, "not_found"));
  EXPECT_TRUE(server.call("GET", "/v2/status").is(404, "not_found", "route"));
  auto const wrongMethod = server.call("POST", "/v1/sequences/nope/kv");
  EXPECT_TRUE(wrongMethod.is(405, "invalid_argument"));
  EXPECT_NE(wrongMethod.header.find("Allow: PUT, GET"), std::string::npos);
}

TEST(BadInput, AFullCacheOrTableRefusesAndRecovers) {
  Serve const server({"--cache-tokens", "64", "--max-sequences", "2"});
  auto const first = pathOf(server.post("/v1/sequences", {{"num_tokens", 48}}));
  EXPECT_TRUE(server.call("POST", "/v1/sequences", R"({"num_tokens": 32})").is(507, "out_of_memory"));
  EXPECT_TRUE(server.call("POST", "/v1/sequences", R"({"num_tokens": 1073741824})").is(507, "out_of_memory"));
  server.post("/v1/sequences", {{"num_tokens", 1}});
  EXPECT_TRUE(server.call("POST", "/v1/sequences", R"({"num_tokens": 1})").is(429, "busy"));
  server.call("DELETE", first);
  EXPECT_EQ(server.post("/v1/sequences", {{"num_tokens", 32}})["state"], "allocated");
}

TEST(BadInput, ABodyOfTheWrongLengthLeavesTheSequenceUnready) {
  Serve const server;
  auto const bytes = shardOf(1, 1024);
  auto const path = pathOf(server.post("/v1/sequences", {{"tokens", prompt(1024)}}));
  auto const inChunks = headerOf("PUT", path + "/kv", "Transfer-Encoding: chunked");
  for (auto const& body : {std::string(), bytes.substr(1), bytes + "x", std::string(20_MiB, 'x')}) {
    EXPECT_TRUE(server.call("PUT", path + "/kv", body).is(400, "invalid_argument", "524288"));
    EXPECT_TRUE(sendRaw(server, inChunks + chunked(body)).is(400, "invalid_argument", "524288"));
  }
  beginPut(server, path, bytes.size()).write(bytes.substr(1));
  EXPECT_TRUE(eventually([&] { return server.get("/v1/status")["blocks"]["pinned"] == 0; }));
  EXPECT_TRUE(server.call("POST", path + "/offer").is(409, "invalid_argument", "not ready"));
  EXPECT_EQ(server.post("/v1/sequences", {{"tokens", prompt(1024)}})["cached_tokens"], 0);

  EXPECT_EQ(sendRaw(server, inChunks + chunked(bytes)).parsed()["state"], "ready");
  EXPECT_TRUE(server.call("GET", path + "/kv").body == bytes);
}

TEST(BadInput, OversizedMalformedAndStalledRequests) {
  Serve const server;
  EXPECT_TRUE(
      server.call("GET", "/v1/status", "", "X: " + std::string(20'000, 'x') + "\r\n").is(431, "invalid_argument"));
  EXPECT_TRUE(
      sendRaw(server, headerOf("POST", "/v1/sequences", "Content-Length: 99999999999")).is(413, "invalid_argument"));
  EXPECT_TRUE(sendRaw(server, headerOf("POST", "/v1/sequences", "Transfer-Encoding: chunked") +
                                  chunked(std::string(17_MiB, ' ')))
                  .is(413, "invalid_argument"));
  EXPECT_TRUE(sendRaw(server, "\x16\x03\x01 not HTTP\r\n\r\n").is(400, "invalid_argument", "HTTP"));
  EXPECT_TRUE(sendRaw(server, headerOf("POST", "/v1/sequences", "Transfer-Encoding: chunked") + "zz\r\n")
                  .is(400, "invalid_argument"));

  Serve const hasty({"--http-timeout", "1s"});
  auto const path = pathOf(hasty.post("/v1/sequences", {{"num_tokens", 1}}));
  RawSocket silent(hasty.port);
  RawSocket halfHeader(hasty.port, "GET /v1/sta");
  RawSocket halfJson(hasty.port, headerOf("POST", "/v1/sequences", "Content-Length: 9") + "{");
  RawSocket halfPut(hasty.port, headerOf("PUT", path + "/kv", "Content-Length: 512") + "x");
  for (auto* socket : {&halfHeader, &halfJson, &halfPut}) EXPECT_TRUE(Reply::parse(socket->read()).is(408, "timeout"));
  EXPECT_EQ(silent.read(), "");
  EXPECT_EQ(hasty.get("/v1/status")["blocks"]["pinned"], 0);
}

TEST(BadInput, AReaderThatStallsIsDroppedAndItsBlocksUnpinned) {
  Serve const server({"--http-timeout", "1s", "--cache-size", "64MiB"});
  auto const path = server.fill({{"num_tokens", 65536}}, std::string(32_MiB, 'x'));
  RawSocket reader(server.port, Serve::format("GET", path + "/kv"));
  reader.read("\r\n\r\n");
  EXPECT_TRUE(eventually([&] { return server.get("/v1/status")["blocks"]["pinned"] == 0; }));
  EXPECT_LT(reader.read().size(), 31_MiB);
}

TEST(BadInput, UsersTextStaysText) {
  Serve const server({"--revision", "a\"} 1 forged 2\\"}, {"KVFERRY_X\nforged=1"});
  auto const reply = server.call("GET", "/v1/sequences/%0D%0AForged:%20%FF");
  EXPECT_TRUE(reply.is(404, "not_found", "Forged"));
  EXPECT_EQ(reply.header.find("Forged"), std::string::npos);
  auto const metrics = server.call("GET", "/metrics").body;
  EXPECT_NE(metrics.find(R"(revision="a\"} 1 forged 2\\",)"), std::string::npos);
  EXPECT_NE(server.process.log().find("KVFERRY_X\\x0aforged"), std::string::npos);
}

TEST(Put, NeverWritesSharedOrOfferedBlocks) {
  Serve const server({"--drain-timeout", "0"});
  auto const first = server.fill({{"tokens", prompt(40)}}, shardOf(1, 40));
  EXPECT_TRUE(server.call("PUT", first + "/kv", shardOf(2, 40)).is(409, "invalid_argument", "ready"));

  auto const second = server.fill({{"tokens", prompt(3000)}}, shardOf(2, 3000));
  EXPECT_TRUE(server.call("GET", first + "/kv").body == shardOf(1, 40));
  EXPECT_TRUE(server.call("GET", second + "/kv?start_token=32").body == shardOf(2, 3000, {}, 32));

  auto const third = pathOf(server.post("/v1/sequences", {{"tokens", prompt(3020)}}));
  EXPECT_TRUE(server.call("PUT", third + "/kv?start_token=3000", shardOf(2, 3020, {}, 3000))
                  .is(400, "invalid_argument", "2992"));
  EXPECT_EQ(server.call("PUT", third + "/kv?start_token=2992", shardOf(2, 3020, {}, 2992)).status, 200);
  EXPECT_TRUE(server.call("GET", third + "/kv?start_token=32").body == shardOf(2, 3020, {}, 32));

  auto const offered = pathOf(server.post("/v1/sequences", {{"num_tokens", 40}}));
  server.post(offered + "/offer", {{"streaming", true}});
  EXPECT_TRUE(server.call("PUT", offered + "/kv", shardOf(2, 40)).is(409, "invalid_argument", "under offer"));
}

TEST(Put, ThatWasDeletedOrReplacedWritesNothingMore) {
  Serve const server({"--cache-tokens", "64"});
  auto const late = shardOf(1, 64);
  auto const deleted = pathOf(server.post("/v1/sequences", {{"num_tokens", 64}}));
  auto toDeleted = beginPut(server, deleted, late.size());
  EXPECT_TRUE(server.call("POST", deleted + "/ready").is(409, "busy", "PUT"));
  server.call("DELETE", deleted);

  auto const reused = pathOf(server.post("/v1/sequences", {{"num_tokens", 64}}));
  auto replaced = beginPut(server, reused, late.size());
  EXPECT_EQ(server.call("PUT", reused + "/kv", shardOf(2, 64)).status, 200);
  toDeleted.write(late);
  replaced.write(late);
  EXPECT_TRUE(Reply::parse(toDeleted.read()).is(404, "not_found"));
  EXPECT_TRUE(Reply::parse(replaced.read()).is(409, "cancelled"));
  EXPECT_TRUE(server.call("GET", reused + "/kv").body == shardOf(2, 64));
}

TEST(Put, ThatWasReplacedAndStallsHoldsNothingUp) {
  Serve const server({"--http-timeout", "1h"});
  auto const shard = shardOf(1, 64);
  auto const path = pathOf(server.post("/v1/sequences", {{"num_tokens", 64}}));
  auto const engine = server.attachEngine();
  auto const stalled = beginPut(server, path, shard.size());
  beginPut(server, path, shard.size());
  EXPECT_TRUE(eventually([&] { return server.call("POST", path + "/ready").status == 200; }));
  EXPECT_EQ(server.get("/v1/status")["blocks"]["pinned"], 0);
}

TEST(Put, ThatIsRepeatedUnderItsKeySucceedsAndWritesNothing) {
  Serve const server;
  auto const path = pathOf(server.post("/v1/sequences", {{"num_tokens", 4096}}));
  auto const put = [&](std::uint64_t pattern, std::string const& key) {
    return server.call("PUT", path + "/kv", shardOf(pattern, 4096), "Idempotency-Key: " + key + "\r\n");
  };
  EXPECT_TRUE(put(1, std::string(257, 'k')).is(400, "invalid_argument", "Idempotency-Key"));
  EXPECT_EQ(put(1, "first").parsed()["state"], "ready");
  EXPECT_EQ(put(2, "first").parsed()["state"], "ready");
  EXPECT_TRUE(put(2, "second").is(409, "invalid_argument", "ready"));
  EXPECT_TRUE(server.call("GET", path + "/kv").body == shardOf(1, 4096));
}

TEST(Put, ThatIsRefusedLeavesAnEarlierPutAndMarksAlone) {
  Serve const server;
  auto const shard = shardOf(1, 64);
  auto const written = pathOf(server.post("/v1/sequences", {{"num_tokens", 64}}));
  auto earlier = beginPut(server, written, shard.size());
  EXPECT_TRUE(server.call("PUT", written + "/kv", "short").is(400, "invalid_argument"));
  earlier.write(shard);
  EXPECT_EQ(Reply::parse(earlier.read()).status, 200);

  auto const engine = server.attachEngine();
  auto const marked = pathOf(server.post("/v1/sequences", {{"num_tokens", 64}}));
  server.post(marked + "/ready", {{"layers", {0, 1}}});
  EXPECT_TRUE(server.call("PUT", marked + "/kv", "short").is(400, "invalid_argument"));
  EXPECT_EQ(server.post(marked + "/ready", {{"layers", {1, 4}}})["state"], "ready");
}

TEST(Http, KeepsConnectionsAliveAndAnswersPipelinedRequestsInOrder) {
  Serve const server;
  auto const path = pathOf(server.post("/v1/sequences", {{"num_tokens", 1}}));
  auto const text = RawSocket(server.port, "GET " + path + "?wait=20ms HTTP/1.1\r\n\r\nHEAD /healthz HTTP/1.1\r\n\r\n" +
                                               Serve::format("GET", "/readyz"))
                        .read();
  EXPECT_LT(text.find("allocated"), text.find("Content-Length: 3\r\n\r\nHTTP/1.1 200"));
  EXPECT_NE(text.find("Content-Length: 3\r\n\r\nHTTP/1.1 200"), std::string::npos);
  EXPECT_TRUE(text.ends_with("\r\n\r\nok\n"));
}

TEST(Http, PastTheLimitOnlyProbesAreAnsweredUntilAWaiterHangsUp) {
  Serve const server({"--max-requests", "1", "--http-timeout", "1h"});
  auto const path = pathOf(server.post("/v1/sequences", {{"num_tokens", 1}}));
  std::optional<RawSocket> waiter(std::in_place, server.port, Serve::format("GET", path + "?wait=1h"));
  EXPECT_TRUE(eventually([&] { return server.call("GET", "/v1/status").is(503, "busy"); }));
  std::vector<RawSocket> silent;
  while (silent.size() < 300) silent.emplace_back(server.port);
  EXPECT_EQ(server.call("GET", "/healthz").status, 200);
  EXPECT_EQ(silent.front().read(), "");
  waiter.reset();
  EXPECT_TRUE(eventually([&] { return server.call("GET", "/v1/status").status == 200; }));
}

TEST(Access, ASecretCallsForATokenExceptOnProbes) {
  std::string const secret = "0123456789abcdef";
  ScratchFile const secrets("another secret, for rotation\r\n" + secret + "\r\n");
  Serve const server({"--secret-file", secrets.path()});
  auto const with = [&](std::string const& token) {
    return server.call("GET", "/v1/status", "", "Authorization: bearer " + token + "\r\n");
  };
  for (auto const* target : {"/v1/status", "/metrics", "/nowhere"}) {
    EXPECT_TRUE(server.call("GET", target).is(401, "unauthenticated", "missing"));
  }
  EXPECT_TRUE(with(secret + "0").is(401, "unauthenticated", "wrong"));
  EXPECT_EQ(server.call("GET", "/healthz").status, 200);
  EXPECT_EQ(server.call("GET", "/readyz").status, 200);

  // From the manual's command.
  EXPECT_EQ(with("78c3a67f4195b6d2a22dcda0a5e08749fdd00ccdd97d33b6d54a60a1210c1efb").status, 200);
  EXPECT_EQ(Client(server.url, {.secret = secret}).descriptor().toString(),
            server.ready["descriptor"].get<std::string>());
  EXPECT_EQ(server.process.log().find("in clear"), std::string::npos);
  EXPECT_EQ(with(secret).status, 200);
  EXPECT_NE(server.process.log().find("in clear"), std::string::npos);
  EXPECT_EQ(server.process.log().find(secret), std::string::npos);
  EXPECT_TRUE(throws(ErrorCode::Unauthenticated, {}, [&] { Client(server.url, {.token = "wrong"}).descriptor(); }));
  EXPECT_TRUE(Serve().call("GET", "/v1/status", "", "Origin: http://page.test\r\n").is(403, "unauthenticated"));
}

}  // namespace
}  // namespace kvferry::test
