// The metrics, and the alert rules and dashboard that read them.

#include <fmt/core.h>

#include <boost/algorithm/string/replace.hpp>
#include <boost/url/encode.hpp>
#include <boost/url/rfc/unreserved_chars.hpp>
#include <csignal>

#include "kvferry/detail/address.hpp"
#include "server/serve.hpp"
#include "service/busy_time.hpp"
#include "support/reserved_port.hpp"

namespace kvferry::test {
namespace {

using namespace std::chrono_literals;

constexpr char const* kAlertRules = KVFERRY_TEST_SOURCE "/docker/prometheus-alerts.yaml";

/// A context server with one ready sequence.
struct Offering : Serve {
  Offering() : Serve({"--role", "context", "--drain-timeout", "0"}) {}

  /// The body of a request that fetches or releases a new offer.
  json offer(json const& options = json::object()) const {
    return {{"tickets", {post(source + "/offer", options)["ticket"]}}};
  }
  void awaitOffers() const { get(source + "?wait=25s&until=offer_ended"); }

  std::string source = fill({{"tokens", prompt(100)}}, shardOf(1, 100));
};

TEST(BusyTime, CountsOverlapsOnceAndGapsNever) {
  server::BusyTime busy;
  auto const add = [&](int begin, int end) {
    busy.add(TimePoint(begin * 1s), TimePoint(end * 1s));
    return busy.total();
  };
  EXPECT_EQ(add(10, 12), 2s);
  EXPECT_EQ(add(11, 13), 3s);
  EXPECT_EQ(add(20, 21), 4s);
  EXPECT_EQ(add(21, 21), 4s);
  EXPECT_EQ(add(5, 30), 25s);
  for (int i = 0; i < 10'000; ++i) add(100 + 2 * i, 101 + 2 * i);
  EXPECT_EQ(busy.total(), 10'025s);
  auto const spanningAll = add(0, 20'100);
  EXPECT_GT(spanningAll, 14'000s);
  EXPECT_LE(spanningAll, 20'100s);
}

TEST(Histograms, PutEachWaitInItsPhase) {
  Offering const context;
  Serve const generation({"--path", "tcp"});
  auto const request = context.offer();
  std::this_thread::sleep_for(110ms);
  auto const fetched = generation.fetch(request);
  ASSERT_EQ(fetched["state"], "ready");
  context.awaitOffers();
  EXPECT_EQ(context.metric(R"(offer_phase_seconds_bucket{phase="waiting",le="0.1"})"), 0);
  EXPECT_EQ(context.metric(R"(offer_phase_seconds_bucket{phase="waiting",le="30"})"), 1);

  for (auto const& [server, kind] : {std::pair<Serve const*, char const*>{&context, "offer"}, {&generation, "fetch"}}) {
    double whole = 0;
    for (auto const* phase : {"waiting", "moving"}) {
      auto const sum = server->metric(fmt::format(R"({}_phase_seconds_sum{{phase="{}"}})", kind, phase));
      EXPECT_GT(sum, 0);
      EXPECT_NEAR(sum,
                  server->metric(fmt::format(R"(transfer_phase_seconds_total{{kind="{}",phase="{}"}})", kind, phase)),
                  1e-6);
      whole += sum;
    }
    EXPECT_NEAR(server->metric(fmt::format("{}_seconds_sum", kind)), whole, 1e-6);
  }
  EXPECT_EQ(generation.metric(R"(link_wire_bytes_total{link="tcp"})"), fetched["wire_bytes"]);
  EXPECT_EQ(generation.metric(R"(link_wire_bytes_total{link="shared-memory"})"), 0);
  EXPECT_NEAR(generation.metric(R"(link_busy_seconds_total{link="tcp"})"),
              generation.metric(R"(fetch_phase_seconds_sum{phase="moving"})"), 1e-6);
}

TEST(Histograms, LeaveOutFailuresAndReleases) {
  Offering const context;
  Serve const generation;
  generation.post("/v1/tickets/release", context.offer());
  auto const expired = context.offer({{"lease", "1ms"}});
  context.awaitOffers();
  EXPECT_EQ(generation.fetch(expired)["state"], "failed");
  EXPECT_EQ(context.metric(R"(transfers_succeeded_total{kind="offer"})"), 1);
  EXPECT_EQ(context.metric("offer_seconds_count"), 0);
  EXPECT_EQ(generation.metric("fetch_seconds_count"), 0);
}

TEST(StagingRatio, ShowsTheSlotsThatWaitForAStoppedPeer) {
  Serve const context({"--drain-timeout", "0", "--peer-timeout", "1h"});
  Serve const generation({"--path", "tcp", "--drain-timeout", "0", "--peer-timeout", "1h", "--chunk-size", "4KiB",
                          "--staging-size", "32KiB", "--fallback-size", "0"});
  auto const source = context.fill({{"num_tokens", 1000}}, shardOf(1, 1000));
  auto const request = [&] { return json{{"tickets", {context.post(source + "/offer")["ticket"]}}}; };
  ASSERT_EQ(generation.fetch(request())["state"], "ready");
  EXPECT_EQ(generation.metric("staging_used_ratio"), 0);

  auto const stalled = request();
  context.process.signal(SIGSTOP);
  generation.post("/v1/fetches", stalled);
  EXPECT_TRUE(eventually([&] {
    auto const ratio = generation.metric("staging_used_ratio");
    return ratio > 0 && ratio == generation.metric("staging_used_bytes") / 32768;
  }));
  context.process.signal(SIGCONT);
  EXPECT_TRUE(eventually([&] { return generation.metric("staging_used_ratio") == 0; }));
}

/// A Prometheus of the test's own, with the shipped rules, which scrapes five times a second.
class Prometheus {
 public:
  explicit Prometheus(std::initializer_list<Serve const*> servers) {
    auto targets = json::array();
    for (auto const* server : servers) targets.push_back(server->ready["http"]);
    json const job{{"job_name", "kvferry"}, {"scrape_timeout", "200ms"}, {"static_configs", {{{"targets", targets}}}}};
    json const config{{"global", {{"scrape_interval", "200ms"}, {"evaluation_interval", "200ms"}}},
                      {"rule_files", {kAlertRules}},
                      {"scrape_configs", {job}}};
    folder_.write("/prometheus.yml", config.dump());
    process_.emplace(Words{"prometheus", "--config.file=" + folder_.path() + "/prometheus.yml",
                           "--storage.tsdb.path=" + folder_.path() + "/data", "--web.listen-address=" + port_.address(),
                           "--scrape.discovery-reload-interval=100ms"});
    EXPECT_TRUE(eventually([&] { return mentions(process_->log(), "ready to receive web requests"); }, 60s));
  }

  /// The series of an instant query that have a number. Throws if the query is refused.
  json query(std::string const& expression) const {
    auto const target = "/api/v1/query?query=" + boost::urls::encode(expression, boost::urls::unreserved_chars);
    RawSocket socket(detail::Address::parse(port_.address()).port, "GET " + target + " HTTP/1.0\r\n\r\n");
    auto const text = socket.read();
    auto const answer = json::parse(text.substr(text.find("\r\n\r\n")));
    if (answer.at("status") != "success") throw std::runtime_error(expression + ": " + answer.dump());
    auto found = json::array();
    for (auto const& series : answer.at("data").at("result")) {
      if (series.at("value").at(1) != "NaN") found.push_back(series.at("metric"));
    }
    return found;
  }

 private:
  ScratchFolder folder_;
  ReservedPort port_;
  std::optional<Process> process_;
};

/// With Grafana's variables filled in as for "All".
Words dashboardQueries() {
  auto text = readFile(KVFERRY_TEST_SOURCE "/docker/grafana-dashboard.json");
  boost::replace_all(text, "$job", ".*");
  boost::replace_all(text, "$instance", ".*");
  boost::replace_all(text, "$__rate_interval", "5m");
  auto const dashboard = json::parse(text);
  Words queries;
  for (auto const& panel : dashboard.at("panels")) {
    for (auto const& target : panel.value("targets", json::array())) queries.push_back(target.at("expr"));
  }
  for (auto const& variable : dashboard.at("templating").at("list")) {
    if (variable.at("type") != "query") continue;
    auto const call = variable.at("query").get<std::string>();  // label_values({selector}, label)
    queries.push_back(call.substr(call.find('{'), call.rfind('}') + 1 - call.find('{')));
  }
  return queries;
}

class WithPrometheus : public testing::Test {
 protected:
  void SetUp() override {
    if (runShell("command -v prometheus && command -v promtool").exitCode != 0)
      GTEST_SKIP() << "it needs prometheus and promtool";
  }

  static testing::AssertionResult promtoolAccepts(Words const& arguments, std::string const& input = "/dev/null") {
    Finished const check(Words{"sh", "-c", R"(exec promtool "$@" < "$0")", input} + arguments);
    return check.exitCode == 0 ? testing::AssertionSuccess() : testing::AssertionFailure() << check.out << check.err;
  }
};

TEST_F(WithPrometheus, EachAlertFiresForItsTroubleAndNoneOnAHealthyFleet) {
  EXPECT_TRUE(promtoolAccepts({"check", "rules", "--lint-fatal", kAlertRules}));
  EXPECT_TRUE(promtoolAccepts({"test", "rules", KVFERRY_TEST_SOURCE "/tests/server/alerts_test.yaml"}));
}

TEST_F(WithPrometheus, TheMetricsAreWellFormedWhateverTheRevision) {
  Serve const server({"--revision", "a\"} 1 \\n\\"});
  ScratchFile const metrics(server.call("GET", "/metrics").body);
  EXPECT_TRUE(promtoolAccepts({"check", "metrics"}, metrics.path()));
}

TEST_F(WithPrometheus, AScrapedFleetFillsTheDashboardAndOnlyItsMisconfiguredServerAlerts) {
  Offering const context;
  Serve const generation({"--role", "generation", "--path", "tcp"});
  Serve const misconfigured({"--role", "generation", "--revision", "another"});
  Prometheus const prometheus({&context, &generation, &misconfigured});
  ASSERT_TRUE(eventually([&] { return prometheus.query("kvferry_info").size() == 3; }));

  auto request = context.offer();
  request["tokens"] = prompt(100);
  EXPECT_EQ(generation.fetch(request)["state"], "ready");
  generation.post("/v1/lookups", {{"tokens", prompt(100)}, {"descriptors", {context.ready["descriptor"]}}});
  EXPECT_EQ(generation.metric("lookup_seconds_count"), 1);
  context.offer({{"lease", "1ms"}});
  EXPECT_TRUE(prometheus.query("ALERTS").empty());
  for (int i = 0; i < 3; ++i) EXPECT_EQ(misconfigured.fetch(context.offer())["error"]["code"], "mismatch");

  auto const queries = dashboardQueries();
  EXPECT_GT(queries.size(), 20U);
  for (auto const& query : queries) ASSERT_TRUE(eventually([&] { return !prometheus.query(query).empty(); })) << query;

  auto const firing = prometheus.query(R"(ALERTS{alertstate="firing"})");
  ASSERT_EQ(firing.size(), 1U) << firing;
  EXPECT_EQ(firing[0]["alertname"], "KvferryMisconfigured");
  EXPECT_EQ(firing[0]["instance"], misconfigured.ready["http"]);
  EXPECT_EQ(firing[0]["code"], "mismatch");
}

/// The rules' own tests run on made-up series, which would not notice a metric being renamed.
TEST(AlertRules, NameOnlyMetricsThatExist) {
  auto const served = Serve().call("GET", "/metrics").body;
  std::string connectors;
  for (auto const& file : std::filesystem::recursive_directory_iterator(KVFERRY_TEST_SOURCE "/python/kvferry")) {
    if (file.path().extension() != ".py") continue;
    if (auto const source = readFile(file.path()); mentions(source, "Histogram")) connectors += source;
  }
  auto const rules = readFile(kAlertRules);
  int names = 0;
  for (auto at = rules.find("kvferry_"); at != std::string::npos; at = rules.find("kvferry_", at + 1), ++names) {
    auto name = rules.substr(at, rules.find_first_of("{[\"", at) - at);
    bool const isOfConnectorsOnly = rules[at - 1] == ':';
    if (!isOfConnectorsOnly) {
      EXPECT_TRUE(mentions(served, "# TYPE " + name + " "));
    }
    if (!isOfConnectorsOnly && rules[at - 1] != '?') continue;
    boost::replace_all(name, "kvferry_", "");
    boost::replace_all(name, "_total", "");
    EXPECT_NE(connectors.find('"' + name + '"'), std::string::npos) << name;
  }
  EXPECT_GT(names, 10);
}

}  // namespace
}  // namespace kvferry::test
