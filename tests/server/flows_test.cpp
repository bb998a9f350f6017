#include <sys/resource.h>

#include <csignal>
#include <deque>
#include <sstream>

#include "server/serve.hpp"
#include "support/gpu.hpp"

namespace kvferry::test {
namespace {

using namespace std::chrono_literals;

/// The servers of one side.
struct Side {
  Side(std::string const& role, std::string const& parallel, Words const& more) : topology(Topology::parse(parallel)) {
    for (Rank rank = 0; rank < topology.ranks(); ++rank) {
      Words arguments{"--role", role, "--parallel", parallel, "--rank", std::to_string(rank)};
      arguments.insert(arguments.end(), more.begin(), more.end());
      ranks.emplace_back(arguments);
    }
  }

  Topology topology;
  std::deque<Serve> ranks;
};

struct Prompt {
  std::string transfer;
  Tokens tokens = 0;
  std::string salt;
  std::uint64_t pattern = 0;
  Tokens cached = 0;  ///< What each side is expected to have.
};

class Cluster {
 public:
  Cluster(std::string const& contextParallel, std::string const& generationParallel, Words const& more,
          CacheSpec spec = CacheSpec::fromModel(kModel))
      : spec_(std::move(spec)),
        context_("context", contextParallel, more),
        generation_("generation", generationParallel, more) {}

  void runContextFirst(Prompt const& request, std::string const& path) {
    auto const tickets = offer(request);
    finish(request, startFetches(request, {{"tickets", tickets}}), path);
  }

  void runGenerationFirst(Prompt const& request, std::string const& path) {
    auto descriptors = json::array();
    for (auto const& rank : context_.ranks) descriptors.push_back(rank.get("/v1/status")["descriptor"]);
    auto const fetches = startFetches(request, {{"descriptors", descriptors}, {"transfer", request.transfer}});
    EXPECT_EQ(generation_.ranks[0].get(fetches[0] + "?wait=10ms")["state"], "receiving");
    offer(request);
    finish(request, fetches, path);
  }

 private:
  json offer(Prompt const& request) {
    auto tickets = json::array();
    for (Rank rank = 0; auto const& server : context_.ranks) {
      auto const path = server.fill({{"tokens", prompt(request.tokens)}, {"salt", request.salt}},
                                    shardOf(request.pattern, request.tokens, {context_.topology, rank++}, 0, spec_));
      EXPECT_EQ(server.get(path)["cached_tokens"], request.cached);
      tickets.push_back(
          server.post(path + "/offer", {{"transfer", request.transfer}, {"delete_when_done", true}})["ticket"]);
    }
    return tickets;
  }

  Words startFetches(Prompt const& request, json body) {
    body.update({{"tokens", prompt(request.tokens)}, {"salt", request.salt}});
    Words paths;
    for (auto const& server : generation_.ranks) paths.push_back(pathOf(server.post("/v1/fetches", body)));
    return paths;
  }

  void finish(Prompt const& request, Words const& fetches, std::string const& path) {
    for (Rank rank = 0; rank < fetches.size(); ++rank) {
      auto const& server = generation_.ranks[rank];
      auto const expected = [&](Tokens from) {
        return shardOf(request.pattern, request.tokens, {generation_.topology, rank}, from, spec_);
      };
      auto const sequence = server.get(fetches[rank] + "?wait=25s");
      ASSERT_EQ(sequence["state"], "ready") << sequence;
      EXPECT_EQ(sequence["path"], path);
      EXPECT_EQ(sequence["cached_tokens"], request.cached);
      EXPECT_EQ(sequence["bytes"], expected(request.cached).size());
      EXPECT_EQ(sequence["kv_bytes"], expected(0).size());
      EXPECT_TRUE(server.call("GET", fetches[rank] + "/kv").body == expected(0));
      EXPECT_TRUE(server.call("GET", fetches[rank] + "/kv?start_token=37").body == expected(37));
      server.call("DELETE", fetches[rank]);
    }
    for (auto const* side : {&context_, &generation_}) {
      for (auto const& server : side->ranks) EXPECT_TRUE(server.holdsNothing());
    }
  }

  CacheSpec spec_;
  Side context_;
  Side generation_;
};

void runPrefixesAndSalts(Cluster cluster, std::string const& path) {
  cluster.runContextFirst({"first", 1000, "tenant-a", 1, 0}, path);
  cluster.runContextFirst({"same-prefix", 1500, "tenant-a", 1, 992}, path);
  cluster.runContextFirst({"other-salt", 1500, "tenant-b", 2, 0}, path);
  cluster.runGenerationFirst({"generation-first", 1600, "tenant-b", 2, 1488}, path);
}

class Paths : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(, Paths, testing::Values("direct", "ucx-tcp"),
                         [](auto const& path) { return path.param.substr(0, 3); });

TEST_P(Paths, TwoContextRanksFeedFourGenerationRanks) {
  runPrefixesAndSalts({"tp=2", "tp=2,pp=2", {"--path", GetParam(), "--checksum"}}, GetParam());
}

TEST_P(Paths, GpuPoolsAreWrittenMovedAndRead) {
  KVFERRY_NEEDS_GPU();
  runPrefixesAndSalts({"tp=1", "tp=2", {"--path", GetParam(), "--memory", "cuda:0", "--cache-size", "256MiB"}},
                      GetParam());
}

TEST(Flows, AHybridModelMovesToContextParallelRanks) {
  std::vector<PartSpec> const keyAndValue{{"k", 2, 24, "bf16"}, {"v", 2, 40, "bf16"}};
  CacheSpec const spec{"hybrid",
                       "",
                       5,
                       {{"full", {1, 4}, keyAndValue},
                        {"window", {0, 2}, keyAndValue, Retention::Window, 50, 4},
                        {"state", {2, 3}, {{"ssm", 2, 300'000, "fp32"}}, Retention::State}}};
  ScratchFile const model(spec.toJson());
  Cluster("pp=2", "cp=2,cp_interleave=16", {"--model", model.path(), "--cache-size", "64MiB"}, spec)
      .runContextFirst({"hybrid", 333, "", 3, 0}, "direct");
}

/// A context server with one ready sequence, and a generation server.
class Pair : public testing::Test {
 protected:
  json offer(json const& options = json::object()) const {
    return {{"tickets", {context.post(source + "/offer", options)["ticket"]}}};
  }
  json endedOffer() const { return context.get(source + "?wait=25s&until=offer_ended")["offer"]; }

  /// A fetch of an offer that will never be made.
  json neverOffered() const { return {{"tickets", {context.post("/v1/tickets", {{"num_tokens", 100}})["ticket"]}}}; }

  Serve context{{"--role", "context", "--drain-timeout", "1h", "--lease", "1h", "--max-lease", "2h"}};
  Serve generation{{"--role", "generation", "--trace-events", "100", "--timeout", "1h", "--drain-timeout", "0"}};
  std::string source = context.fill({{"tokens", prompt(100)}}, shardOf(1, 100));
};

TEST_F(Pair, ReportsATransferInStatusMetricsHoldersAndTrace) {
  auto const request = offer({{"transfer", 42}, {"payload", "AAEC/w=="}});
  auto const holders = context.get("/v1/holders?block_tables=true")["holders"];
  ASSERT_EQ(holders.size(), 2U);
  EXPECT_EQ(holders[1]["id"], "42");
  EXPECT_EQ(holders[1]["kind"], "offer");
  EXPECT_EQ(holders[1]["sequence"], holders[0]["id"]);
  EXPECT_EQ(holders[1]["block_tables"], context.get(source)["block_tables"]);
  EXPECT_EQ(context.get("/v1/status")["blocks"]["pinned"], 7);

  EXPECT_EQ(generation.fetch(request)["fetch"]["payload"], "AAEC/w==");
  EXPECT_EQ(endedOffer()["state"], "succeeded");
  EXPECT_EQ(context.metric(R"(transfer_bytes_total{kind="offer"})"), 51200);
  EXPECT_EQ(generation.metric(R"(transfer_bytes_total{kind="fetch"})"), 51200);
  EXPECT_EQ(generation.metric(R"(transfer_wire_bytes_total{kind="fetch"})"), 51200);
  EXPECT_EQ(generation.get("/v1/status")["peers"][0]["link"], "shared-memory");
  EXPECT_EQ(generation.get("/v1/trace")["events"].at(0)["transfer"], "42");
  EXPECT_TRUE(context.call("GET", "/v1/trace").is(404, "not_found", "--trace-events"));
}

TEST_F(Pair, AnExpiredTicketFailsAndTheSequenceCanBeOfferedAgain) {
  auto const expired = offer({{"transfer", "late"}, {"lease", "20ms"}});
  EXPECT_EQ(endedOffer()["error"]["code"], "lease_expired");
  EXPECT_EQ(context.metric("lease_expiries_total"), 1);
  auto const failed = generation.fetch(expired);
  EXPECT_EQ(failed["state"], "failed");
  EXPECT_EQ(failed["error"]["code"], "lease_expired");
  EXPECT_EQ(generation.get("/v1/status")["blocks"]["used"], 0);
  EXPECT_TRUE(generation.call("GET", pathOf(failed) + "/kv").is(409, "invalid_argument", "failed"));
  EXPECT_TRUE(context.call("POST", source + "/offer", R"({"transfer": "late"})").is(409, "duplicate_id"));
  EXPECT_EQ(generation.fetch(offer())["state"], "ready");
}

TEST_F(Pair, ForgedTicketsAndWrongSaltsFail) {
  EXPECT_TRUE(
      generation.call("POST", "/v1/fetches", R"({"tickets": ["forged"]})").is(400, "invalid_argument", "ticket"));
  auto unknown = neverOffered();
  unknown["timeout"] = 0.05;
  EXPECT_EQ(generation.fetch(unknown)["error"]["code"], "timeout");

  auto request = offer();
  request["tokens"] = prompt(99);
  EXPECT_TRUE(generation.call("POST", "/v1/fetches", request.dump()).is(400, "mismatch", "99"));
  request.update({{"tokens", prompt(100)}, {"salt", "another tenant"}});
  EXPECT_EQ(generation.fetch(request)["error"]["code"], "mismatch");
  EXPECT_EQ(generation.metric(R"(transfers_failed_total{kind="fetch",code="mismatch"})"), 1);
  auto const blocks = generation.get("/v1/status")["blocks"];
  EXPECT_EQ(blocks["free"], blocks["total"]);
  EXPECT_TRUE(context.call("POST", "/v1/fetches", request.dump()).is(409, "unsupported", "context"));
  context.call("DELETE", source);
}

TEST_F(Pair, AReleaseEndsTheOfferWithoutMovingBytes) {
  auto const request = offer();
  generation.post("/v1/tickets/renew", request);
  generation.post("/v1/tickets/release", request);
  auto const ended = endedOffer();
  EXPECT_EQ(ended["state"], "succeeded");
  EXPECT_EQ(ended["bytes"], 0);
  EXPECT_EQ(generation.fetch(request)["error"]["code"], "offer_ended");
}

TEST_F(Pair, AHeldOfferServesFetchesUntilItIsReleased) {
  auto const request = offer({{"hold", true}});
  EXPECT_EQ(generation.fetch(request)["state"], "ready");
  EXPECT_EQ(generation.fetch(request)["state"], "ready");
  generation.post("/v1/tickets/release", request);
  EXPECT_EQ(endedOffer()["bytes"], 2 * 51200);
}

TEST_F(Pair, DeleteCancelsWhatIsInFlight) {
  auto const request = offer();
  auto const never = neverOffered();
  auto const waiting = pathOf(generation.post("/v1/fetches", never));
  EXPECT_TRUE(generation.call("POST", "/v1/fetches", never.dump()).is(409, "duplicate_id"));
  RawSocket waiter(generation.port, Serve::format("GET", waiting + "?wait=1h"));
  for (bool const first : {true, false}) {
    EXPECT_EQ(context.call("DELETE", source).parsed()["deleted"], first);
    EXPECT_EQ(generation.call("DELETE", waiting).parsed()["deleted"], first);
    EXPECT_EQ(context.get("/v1/status")["blocks"]["pinned"], 0);
    EXPECT_EQ(generation.get("/v1/status")["blocks"]["pinned"], 0);
  }
  EXPECT_TRUE(Reply::parse(waiter.read()).is(404, "not_found"));
  EXPECT_TRUE(context.holdsNothing());
  EXPECT_TRUE(generation.holdsNothing());
  EXPECT_EQ(generation.fetch(request)["error"]["code"], "cancelled");
}

TEST_F(Pair, RetriedPostsActOnce) {
  auto const first = offer({{"transfer", "retried"}});
  EXPECT_EQ(offer({{"transfer", "retried"}}), first);
  auto const fetch = [&](json const& body) {
    return generation.call("POST", "/v1/fetches", body.dump(), "Idempotency-Key: k\r\n");
  };
  auto const path = pathOf(fetch(first).parsed());
  EXPECT_EQ(generation.get(path + "?wait=25s")["state"], "ready");
  EXPECT_EQ(pathOf(fetch(first).parsed()), path);
  EXPECT_TRUE(fetch(neverOffered()).is(422, "duplicate_id", "Idempotency-Key"));
  EXPECT_EQ(generation.get("/v1/status")["sequences"], 1);
  generation.call("DELETE", path);
  EXPECT_TRUE(fetch(first).is(404, "not_found"));
}

TEST_F(Pair, AnAbandonedSequenceExpiresButNotUnderOffer) {
  auto const offered = pathOf(context.post("/v1/sequences", {{"num_tokens", 10}, {"ttl", "2s"}}));
  context.post(offered + "/offer", {{"streaming", true}});
  context.post("/v1/sequences", {{"num_tokens", 10}, {"ttl", "2100ms"}});
  EXPECT_TRUE(eventually([&] { return context.metric(R"(sequences_reclaimed_total{reason="expired"})") == 1; }));
  EXPECT_EQ(context.call("DELETE", offered).parsed()["deleted"], true);
  context.call("DELETE", source);
  EXPECT_TRUE(context.holdsNothing());
}

TEST_F(Pair, SigtermServesTheOffersAlreadyMadeAndRefusesNewWork) {
  auto const request = offer();
  context.process.signal(SIGTERM);
  EXPECT_TRUE(eventually([&] { return context.call("GET", "/readyz").is(503, "closed"); }));
  EXPECT_EQ(context.call("GET", "/healthz").status, 200);
  EXPECT_TRUE(context.call("POST", "/v1/sequences", R"({"num_tokens": 1})").is(503, "closed", "draining"));
  EXPECT_TRUE(context.call("POST", source + "/offer").is(503, "closed"));
  EXPECT_TRUE(generation.call("GET", pathOf(generation.fetch(request)) + "/kv").body == shardOf(1, 100));
  EXPECT_EQ(context.stop(0), 0);
}

TEST_F(Pair, TheDrainTimeoutEndsWhatIsLeftAndAnswersItsWaiters) {
  auto const waiting = pathOf(generation.post("/v1/fetches", neverOffered()));
  RawSocket waiter(generation.port, Serve::format("GET", waiting + "?wait=1h"));
  generation.get("/v1/status");
  EXPECT_EQ(generation.stop(SIGTERM), 0);
  EXPECT_EQ(Reply::parse(waiter.read()).parsed()["error"]["code"], "closed");
}

TEST_F(Pair, AThousandRequestsInFlightAllFinishWhileHealthzAnswers) {
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);

  constexpr std::size_t kRequests = 1000;
  Words fetches;
  std::vector<RawSocket> waiters;
  for (std::size_t i = 0; i < kRequests; ++i) {
    fetches.push_back(pathOf(generation.post(
        "/v1/fetches", {{"descriptors", {context.ready["descriptor"]}}, {"transfer", i}, {"num_tokens", 20}})));
    waiters.emplace_back(generation.port, Serve::format("GET", fetches.back() + "?wait=5min"));
  }
  EXPECT_EQ(generation.get("/v1/status")["fetches"]["active"], kRequests);
  for (std::size_t i = 0; i < kRequests; ++i) {
    if (i % 50 == 0) {
      ASSERT_EQ(generation.call("GET", "/healthz").status, 200);
    }
    context.post(context.fill({{"num_tokens", 20}}, shardOf(i, 20)) + "/offer",
                 {{"transfer", i}, {"delete_when_done", true}});
  }
  for (std::size_t i = 0; i < kRequests; ++i) {
    ASSERT_EQ(Reply::parse(waiters[i].read()).parsed()["state"], "ready");
    ASSERT_TRUE(generation.call("GET", fetches[i] + "/kv").body == shardOf(i, 20));
    generation.call("DELETE", fetches[i]);
  }
  context.call("DELETE", source);
  EXPECT_TRUE(context.holdsNothing());
  EXPECT_TRUE(generation.holdsNothing());
}

long cpuTicks(Serve const& server) {
  auto const stat = readFile("/proc/" + std::to_string(server.process.pid()) + "/stat");
  std::istringstream text(stat.substr(stat.rfind(')') + 2));
  Words const fields{std::istream_iterator<std::string>(text), {}};
  return std::stol(fields.at(11)) + std::stol(fields.at(12));
}

TEST(Flows, ConnectedIdleServersUseUnderOnePercentOfACore) {
  Serve const context({"--path", "ucx-tcp"});
  Serve const generation({"--path", "ucx-tcp"});
  auto const source = context.fill({{"num_tokens", 100}}, shardOf(1, 100));
  ASSERT_EQ(generation.fetch({{"tickets", {context.post(source + "/offer")["ticket"]}}})["state"], "ready");

  // This counts processor time, which a busy machine does not add to. The pause is the thing measured.
  constexpr auto kWindow = 4s;
  auto const contextBefore = cpuTicks(context);
  auto const generationBefore = cpuTicks(generation);
  std::this_thread::sleep_for(kWindow);
  auto const onePercent = kWindow.count() * ::sysconf(_SC_CLK_TCK) / 100;
  EXPECT_LT(cpuTicks(context) - contextBefore, onePercent);
  EXPECT_LT(cpuTicks(generation) - generationBefore, onePercent);
}

}  // namespace
}  // namespace kvferry::test
