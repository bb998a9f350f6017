#include <fmt/core.h>

#include "kvferry/client.hpp"
#include "kvferry/detail/server.hpp"
#include "status/snapshot.hpp"
#include "tools/program.hpp"

namespace kvferry::test {
namespace {

using namespace std::chrono_literals;

TEST(Status, ShowsBlocksPeersAndHolders) {
  Server const context;
  Server const generation;
  Client sender(context.http);
  auto const source = sender.allocate(40);
  sender.put(source.id, std::vector<std::byte>(source.kvBytes));
  auto const ticket = sender.offer(source.id);
  Client receiver(generation.http);
  ASSERT_EQ(receiver.wait(receiver.fetch(ticket).id, 60s).state, SequenceState::Ready);
  sender.waitForOffer(source.id, 60s);
  sender.offer(source.id, {.transfer = "left-waiting", .lease = 5min});

  Finished const text(kvferry({"status", "http://" + context.http}));
  EXPECT_EQ(text.exitCode, 0) << text.err;
  for (auto const* phrase : {"16 in all: 13 free", "3 pinned", "160 KiB", "direct", "shared-memory", "left-waiting"}) {
    EXPECT_TRUE(mentions(text.out, phrase));
  }
  EXPECT_TRUE(mentions(Finished(kvferry({"status", context.http, "--holders=1"})).out, "and 1 younger"));

  auto const view = Finished(kvferry({"status", generation.http, "--json"})).parsed();
  EXPECT_EQ(view.at("peers").at(0).at("address"), context.listen);
  EXPECT_EQ(view.at("holders").at(0).at("blocks"), 3);
  EXPECT_GT(view.at("rates").at("fetches").at("bytes_per_second"), 0);
}

TEST(Status, RatesComeFromTheServersClockAndTextStaysText) {
  Server const server;
  auto status = json::parse(Client(server.http).request("GET", "/v1/status"));
  auto const at = [&](double seconds, Bytes bytes) {
    status["uptime_seconds"] = seconds;
    status["fetches"]["bytes"] = bytes;
    return tools::StatusSnapshot(status.dump(), R"({"holders": []})");
  };
  auto const earlier = at(10, 1_GiB);
  EXPECT_TRUE(mentions(at(12, 4_GiB).toText(earlier, 1), "1.5 GiB/s"));

  status["descriptor"] = "another";
  status["model"] = "\033[2J";
  auto const restarted = at(4, 8_MiB).toText(earlier, 1);
  EXPECT_TRUE(mentions(restarted, " 2 MiB/s"));
  EXPECT_TRUE(mentions(restarted, "RESTARTED"));
  EXPECT_FALSE(mentions(restarted, "\033"));
  EXPECT_TRUE(throws(ErrorCode::Protocol, {"not a kvferry"}, [] { tools::StatusSnapshot("{}", "<html>"); }));
}

TEST(Status, ShowsWireBytesAndTakesAnOlderServersBytesForThem) {
  Server const server;
  auto status = json::parse(Client(server.http).request("GET", "/v1/status"));
  status["offers"].update({{"bytes", 7_GiB}, {"wire_bytes", 5_GiB}});
  status["fetches"]["bytes"] = 3_GiB;
  status["fetches"].erase("wire_bytes");
  tools::StatusSnapshot const snapshot(status.dump(), R"({"holders": []})");
  EXPECT_TRUE(mentions(snapshot.toText({}, 1), " 5 GiB "));
  EXPECT_EQ(json::parse(snapshot.toJson({})).at("fetches").at("wire_bytes"), 3_GiB);
}

TEST(Status, SaysWhenNothingIdentifiesTheWeights) {
  auto const viewOf = [](std::map<std::string, std::string> const& identity, Words const& flags) {
    auto spec = CacheSpec::fromModel("layers=4,kv_heads=4,head_size=64");
    spec.identity = identity;
    ScratchFile const model(spec.toJson());
    Server const server(serveCommand(Words{"--model", model.path()} + flags));
    EXPECT_EQ(Finished(kvferry({"status", server.http, "--json"})).parsed().at("identity"), json(identity));
    return Finished(kvferry({"status", server.http})).out;
  };
  constexpr std::string_view kWarning = "nothing identifies the weights";
  EXPECT_TRUE(mentions(viewOf({}, {}), kWarning));
  EXPECT_TRUE(mentions(viewOf({{"rope", "10000"}}, {}), kWarning));
  EXPECT_TRUE(mentions(viewOf({}, {"--revision=v2"}), "  peers are compared by geometry, revision\n"));
  EXPECT_TRUE(mentions(viewOf({{"weights quantisation", "none"}}, {}), kWarning));
  EXPECT_TRUE(mentions(viewOf({{"rope", "10000"}, {"weights", "ab12"}}, {}),
                       "  peers are compared by geometry, rope, weights\n"));
}

TEST(Status, WatchSurvivesARestart) {
  Server first;
  Process watcher(kvferry({"status", first.http, "--watch", "--json", "--interval=20ms"}));
  auto const comes = [&](auto condition) {
    return eventually([&] { return condition(json::parse(watcher.readLine())); });
  };
  auto const rates = [](json const& view) { return view.value("rates", json::object()); };
  EXPECT_TRUE(comes([&](json const& view) { return !rates(view).value("since_start", true); }));
  EXPECT_EQ(first.stop(), 0);
  EXPECT_TRUE(comes([](json const& view) { return view.contains("error"); }));
  Server const second(serveCommand({"--http", first.http}));
  EXPECT_TRUE(comes([&](json const& view) { return rates(view).value("restarted", false); }));
}

TEST(Status, TakesASecretOrATokenAndExplainsMistakes) {
  ScratchFile const secret(kSecret);
  ScratchFile const token(detail::bearerToken(kSecret));
  Server const server(serveCommand({"--secret-file", secret.path()}));
  auto const status = kvferry({"status", server.http});
  EXPECT_EQ(Finished(status, {fmt::format("KVFERRY_SECRET={}", kSecret)}).exitCode, 0);
  EXPECT_EQ(Finished(status, {"KVFERRY_SECRET_FILE=" + secret.path()}).exitCode, 0);
  EXPECT_EQ(Finished(status + Words{"--secret-file", secret.path(), "--count=2", "--interval=10ms"}).exitCode, 0);
  EXPECT_EQ(Finished(status + Words{"--token-file", token.path()}).exitCode, 0);

  auto const expectFailure = [](Words const& command, std::string_view phrase) {
    Finished const run(command);
    EXPECT_EQ(run.exitCode, 1);
    EXPECT_TRUE(mentions(run.err, phrase));
  };
  expectFailure(status + Words{"--watch"}, "KVFERRY_SECRET");
  expectFailure(kvferry({"status", server.listen}), "--http address");
  auto const port = silentPort();
  expectFailure(kvferry({"status", port.address().toString(), "--timeout=100ms"}), "did not answer");
}

}  // namespace
}  // namespace kvferry::test
