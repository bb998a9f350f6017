// Look-ups between servers, with and without a directory.

#include <fmt/core.h>

#include <csignal>

#include "kvferry/client.hpp"
#include "server/serve.hpp"
#include "support/reserved_port.hpp"

namespace kvferry::test {
namespace {

using namespace std::chrono_literals;

json lookUp(Serve const& server, Tokens tokens, json fields = json::object()) {
  fields.emplace("tokens", prompt(tokens));
  fields.emplace("timeout", "20s");
  return server.post("/v1/lookups", fields);
}

void compute(Serve const& server, Tokens tokens, ReferenceRank const& rank = {}) {
  server.call("DELETE", server.fill({{"tokens", prompt(tokens)}}, shardOf(1, tokens, rank)));
}

/// Both ranks of a node, which have cached the prompt up to different lengths.
struct UnevenNode {
  explicit UnevenNode(Words const& flags)
      : first(flags + Words{"--parallel", "tp=2", "--rank", "0"}),
        second(flags + Words{"--parallel", "tp=2", "--rank", "1"}) {
    compute(first, 600, {{.tp = 2}, 0});
    compute(second, 300, {{.tp = 2}, 1});
  }

  Serve first;
  Serve second;
};

TEST(Reuse, RanksThatDisagreeGiveWhatBothHoldWhateverTheRoles) {
  UnevenNode const node({"--role", "generation"});
  Serve const server({"--role", "context", "--block-size", "32"});
  json const ranks{{"descriptors", {node.second.ready["descriptor"], node.first.ready["descriptor"]}}};
  auto const hit = lookUp(server, 700, ranks);
  ASSERT_EQ(hit["num_tokens"], 288) << hit;
  EXPECT_EQ(hit["bytes"], shardOf(1, 288).size());
  EXPECT_TRUE(eventually([&] { return node.first.get("/v1/status")["blocks"]["pinned"] == 288 / 16; }));

  auto const fetched = server.fetch({{"tickets", {hit["ticket"]}}, {"tokens", prompt(700)}, {"prefetch", true}});
  EXPECT_EQ(server.call("GET", pathOf(fetched) + "/kv").body, shardOf(1, 288));
  auto const again = lookUp(server, 700, ranks);
  EXPECT_EQ(again["cached_tokens"], 288);
  EXPECT_EQ(again["expected_seconds"], 0);
  server.post("/v1/tickets/release", {{"tickets", {again["ticket"]}}});
  EXPECT_EQ(lookUp(server, 700, {{"descriptors", ranks["descriptors"]}, {"only_longer", true}})["num_tokens"], 0);
  EXPECT_TRUE(node.first.holdsNothing());
  EXPECT_TRUE(node.second.holdsNothing());
  EXPECT_EQ(server.metric(R"(lookups_total{kind="asked",result="hit"})"), 2);
  EXPECT_EQ(server.metric(R"(lookup_tokens_total{kind="asked"})"), 2 * 288);
}

TEST(Reuse, AStoppedOrDeadPeerIsAMiss) {
  Serve peer;
  Serve const server;
  Client client(server.url);
  compute(peer, 40);
  Client::LookupOptions options{.ranks = {Client(peer.url).descriptor()}, .timeout = 20s};
  EXPECT_EQ(client.lookup(prompt(40), options).tokens, 32U);
  peer.process.signal(SIGSTOP);
  EXPECT_TRUE(
      eventually([&] { return client.lookup(prompt(40), {.ranks = options.ranks}).reason.ends_with("in time"); }));
  peer.stop(SIGKILL);
  auto const began = Clock::now();
  for (int i = 0; i < 20; ++i) EXPECT_EQ(client.lookup(prompt(40), options).tokens, 0U);
  EXPECT_LT(Clock::now() - began, 10s);
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"--directory"}, [&] { client.lookup(prompt(40)); }));
  EXPECT_TRUE(server.call("POST", "/v1/lookups").is(400, "invalid_argument", "`tokens`"));
}

TEST(DirectoryOptions, ThatCannotWorkAreRefusedWithoutShowingThePassword) {
  for (auto const* url :
       {"localhost:6379", "http://localhost", "redis://", "redis://localhost:99999", "redis://:a#b@localhost"}) {
    EXPECT_TRUE(refusesToStart({"--model", kModel, "--directory", url}, 2, "must be redis://")) << url;
  }
  EXPECT_TRUE(refusesToStart({"--model", kModel, "--directory", "redis://localhost/one"}, 2, "database's number"));
  EXPECT_TRUE(refusesToStart({"--model", kModel, "--directory", "redis://directory.invalid"}, 2, "needs a secret"));
  EXPECT_TRUE(refusesToStart({"--model", kModel, "--directory", "redis://localhost:1", "--parallel", "tp=2"}, 2,
                             "need --node"));
  EXPECT_TRUE(refusesToStart({"--model", kModel, "--directory", "redis://localhost:1", "--directory-ca-file", "ca.pem"},
                             2, "rediss://"));
  Finished const refused(Serve::commandWith({"--model", kModel, "--directory", "redis://hunter2@localhost:1"}));
  EXPECT_TRUE(mentions(refused.err, "no password"));
  EXPECT_EQ(countOf(refused.err, "hunter2"), 0U);
}

TEST(DirectoryOptions, NeedADirectory) {
  for (std::string const option :
       {"--node", "--directory-password-file", "--directory-ca-file", "--directory-cert-file"}) {
    EXPECT_TRUE(refusesToStart({"--model", kModel, option, "a"}, 2, option + " needs --directory"));
  }
}

/// A Redis server of the test's own.
class WithDirectory : public testing::Test {
 protected:
  void SetUp() override {
    if (Process({"sh", "-c", "command -v redis-server && command -v openssl"}).wait() != 0)
      GTEST_SKIP() << "it needs redis-server and openssl";
  }

  void startRedis(Words const& flags = {}) {
    redis.emplace(Words{"redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", folder.path()} +
                  flags);
    while (redis->readLine().find("Ready to accept") == std::string::npos) {
    }
  }

  std::string ask(Words const& command) const { return Finished(Words{"redis-cli", "-p", port} + command).out; }

  static bool comesToFind(Serve const& server, Tokens tokens, Tokens found) {
    return eventually([&] { return lookUp(server, tokens)["num_tokens"] == found; });
  }

  ScratchFolder folder;
  ReservedPort reserved;
  std::string const port = reserved.address().substr(reserved.address().find(':') + 1);
  Words const directory{"--directory", "redis://" + reserved.address()};
  std::optional<Process> redis;
};

TEST_F(WithDirectory, FindsTheNodeWithTheLongestPrefixAndThenTheNext) {
  startRedis();
  UnevenNode const node(directory + Words{"--node", "uneven"});
  Serve longest(directory);
  Serve const server(directory);
  auto const path = longest.fill({{"tokens", prompt(100)}}, shardOf(1, 100));
  auto const tokens = prompt(800);
  longest.post(path + "/append", {{"tokens", std::vector(tokens.begin() + 100, tokens.end())}});
  longest.call("PUT", path + "/kv", shardOf(1, 800));
  EXPECT_TRUE(comesToFind(server, 900, 800));
  EXPECT_EQ(lookUp(server, 900, {{"salt", "another"}})["num_tokens"], 0);
  EXPECT_EQ(longest.metric(R"(lookups_total{kind="served",result="miss"})"), 0)
      << "it was sent another tenant's prompt";

  longest.stop(SIGKILL);
  ASSERT_TRUE(comesToFind(server, 900, 288));
  auto const fetched = server.fetch({{"tickets", {lookUp(server, 900)["ticket"]}}, {"tokens", prompt(900)}});
  EXPECT_EQ(server.call("GET", pathOf(fetched) + "/kv").body, shardOf(1, 288));
}

TEST_F(WithDirectory, OnlyAServerThatHasOneReportsWhetherItIsConnected) {
  EXPECT_FALSE(mentions(Serve().call("GET", "/metrics").body, "directory_connected"));
  Serve const server(directory);
  EXPECT_EQ(server.metric("directory_connected"), 0);
  startRedis();
  EXPECT_TRUE(eventually([&] { return server.metric("directory_connected") == 1; }));
}

TEST_F(WithDirectory, EntriesGoWithTheirBlocksAndTheirNode) {
  startRedis();
  Serve peer(directory + Words{"--cache-tokens", "1024"});
  compute(peer, 600);
  auto const entries = [&](char const* kind) { return countOf(ask({"keys", "*"}), kind); };
  EXPECT_TRUE(eventually([&] { return entries(":prefix:") == 2; }));
  EXPECT_LE(std::stoi(ask({"eval", "return redis.call('ttl', redis.call('keys', '*:rank:*')[1])", "0"})), 10);
  peer.post("/v1/sequences", {{"num_tokens", 700}});
  EXPECT_TRUE(eventually([&] { return entries(":prefix:") == 1; }));
  EXPECT_EQ(peer.stop(SIGTERM), 0);
  EXPECT_EQ(entries(":rank:"), 0U);
}

TEST_F(WithDirectory, ShowsNothingOfANodeWithOtherWeights) {
  startRedis();
  auto spec = CacheSpec::fromModel(kModel);
  spec.identity["weights"] = "one";
  ScratchFile const one(spec.toJson());
  spec.identity["weights"] = "another";
  ScratchFile const another(spec.toJson());
  Serve const peer(directory + Words{"--model", one.path()});
  Serve const same(directory + Words{"--model", one.path()});
  Serve const other(directory + Words{"--model", another.path()});
  compute(peer, 300);
  ASSERT_TRUE(comesToFind(same, 300, 288));
  EXPECT_TRUE(eventually([&] { return mentions(lookUp(other, 300)["reason"], "knows no other node"); }));
}

TEST_F(WithDirectory, ThatIsDownIsAMissUntilItIsBack) {
  Serve const peer(directory);
  Serve const server(directory);
  compute(peer, 300);
  EXPECT_TRUE(mentions(lookUp(server, 300)["reason"], "not connected"));
  for (int const signal : {SIGKILL, SIGSTOP}) {
    startRedis();
    EXPECT_TRUE(comesToFind(server, 300, 288));
    redis->signal(signal);
    EXPECT_TRUE(eventually([&] { return lookUp(server, 300, {{"timeout", "50ms"}})["num_tokens"] == 0; }));
    EXPECT_EQ(lookUp(server, 300, {{"descriptors", {peer.ready["descriptor"]}}})["num_tokens"], 288);
    redis.reset();
  }
}

TEST_F(WithDirectory, ForgedEntriesAreMissesAndLeadNowhere) {
  startRedis();
  Words const secret{"KVFERRY_SECRET=0123456789abcdef"};
  Serve peer(directory, secret);
  Serve const server(directory, secret);
  Serve const outsider({}, secret);
  Client holder(peer.url, {.secret = "0123456789abcdef"});
  Client client(server.url, {.secret = "0123456789abcdef"});
  holder.put(holder.allocate(prompt(300)).id, std::as_bytes(std::span<char const>(shardOf(1, 300))));
  ASSERT_TRUE(eventually([&] { return client.lookup(prompt(300), {.timeout = 20s}).tokens == 288; }));
  peer.stop(SIGKILL);

  for (auto const* forgery : {"for _, k in ipairs(redis.call('keys', '*:rank:*')) do redis.call('set', k, "
                              "string.sub(redis.call('get', k), 1, 32) .. ARGV[1]) end",
                              "redis.call('zadd', redis.call('keys', '*:prefix:*')[1], 9e15, 'x', 9e15, "
                              "string.rep('a', 32) .. ':99999999:1')",
                              "redis.call('set', redis.call('keys', '*:prefix:*')[1], 'not a set')"}) {
    ASSERT_EQ(ask({"eval", forgery, "0", outsider.ready["descriptor"]}), "\n");
    EXPECT_TRUE(mentions(client.lookup(prompt(300), {.timeout = 20s}).reason, "the directory"));
  }
  EXPECT_TRUE(
      json::parse(Client(outsider.url, {.secret = "0123456789abcdef"}).request("GET", "/v1/status"))["peers"].empty());
}

TEST_F(WithDirectory, TakesAPasswordAndTlsAndVerifiesTheServer) {
  auto const pem = folder.path() + "/both.pem";
  ASSERT_EQ(
      runShell(fmt::format("cd {} && openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem -subj "
                           "/CN=test -addext subjectAltName=IP:127.0.0.1 && cat cert.pem key.pem > both.pem",
                           folder.path()))
          .exitCode,
      0);
  startRedis({"--port", "0", "--tls-port", port, "--tls-cert-file", pem, "--tls-key-file", pem, "--tls-ca-cert-file",
              pem, "--requirepass", "p@ss"});
  auto const flags = [&](std::string const& login, std::string const& host = "127.0.0.1") {
    return Words{"--directory",           fmt::format("rediss://{}{}:{}/3", login, host, port),
                 "--directory-ca-file",   folder.path() + "/cert.pem",
                 "--directory-cert-file", pem};
  };
  ScratchFile const password("p@ss\r\n");
  Serve const peer(flags("default:p%40ss@"));
  Serve const server(flags("") + Words{"--directory-password-file", password.path()});
  compute(peer, 300);
  EXPECT_TRUE(comesToFind(server, 300, 288));

  auto const complains = [](Words const& arguments, std::string_view phrase) {
    Serve const refused(arguments);
    return eventually([&] { return countOf(refused.process.log(), phrase) == 1; });
  };
  EXPECT_TRUE(complains(flags(":wrong@"), "WRONGPASS"));
  EXPECT_TRUE(complains(flags(":p%40ss@", "localhost"), "for another host"));
  EXPECT_TRUE(complains({"--directory", "rediss://" + reserved.address()}, "certificate verify failed"));
}

TEST_F(WithDirectory, AReplayedFleetReusesWhatOneCacheWouldAndOutlivesANode) {
  startRedis();
  auto const replay = [](Words const& flags) {
    return Finished(Words{programFolder() / "kvferry", "replay", "--nodes", "4", "--requests", "24", "--json"} + flags,
                    {}, 4min)
        .parsed();
  };
  auto const whole = replay({});
  EXPECT_GT(whole["fetched_tokens"], 0);
  EXPECT_GE(whole["local_tokens"].get<double>() + whole["fetched_tokens"].get<double>(),
            0.95 * whole["shared_cache_tokens"].get<double>());
  auto const struck = replay(directory + Words{"--kill-after", "12"});
  EXPECT_GT(struck["fetched_tokens"], 0);
  EXPECT_EQ(struck["nodes"][3]["requests"], 3);
  for (auto const& result : {whole, struck}) {
    EXPECT_EQ(result["requests"], 24);
    EXPECT_EQ(result["wrong_bytes"], 0);
  }
}

}  // namespace
}  // namespace kvferry::test
