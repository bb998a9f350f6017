#include <fmt/core.h>

#include "kvferry/client.hpp"
#include "kvferry/detail/socket.hpp"
#include "server/serve.hpp"

namespace kvferry::test {
namespace {

TEST(Settings, ThatCannotWorkAreNamed) {
  Words const small{fmt::format("KVFERRY_MODEL={}", kModel), "KVFERRY_CACHE_SIZE=1MiB"};
  detail::Listener const taken({"127.0.0.1"}, false);
  EXPECT_TRUE(refusesToStart({}, 2, "--model"));
  EXPECT_TRUE(refusesToStart({}, 2, "KVFERRY_LEASE", {"KVFERRY_LEASE=long"}));
  EXPECT_TRUE(refusesToStart({"--http", "0.0.0.0:0"}, 2, "needs a secret", small));
  EXPECT_TRUE(refusesToStart({"--listen", "0.0.0.0:0", "--advertise", "localhost"}, 2, "needs a secret", small));
  EXPECT_TRUE(refusesToStart({"--http", taken.address().toString()}, 1, "in use", small));
  EXPECT_TRUE(refusesToStart({"--rank", "1"}, 2, "rank", small));
  EXPECT_TRUE(refusesToStart({"--role", "prefill"}, 2, "context, generation or both", small));
  EXPECT_TRUE(refusesToStart({"--compression", "zip"}, 2, "auto, on or off", small));
  for (auto const& [text, phrase] : std::vector<std::pair<std::string, std::string>>{
           {"role: both\ncache_sise: 1GiB\n", ":2: unknown key 'cache_sise': did you mean 'cache_size'?"},
           {"lease: 1s\nlease: 2s\n", "twice"},
           {"block-size: many\n", ":1: --block-size"},
           {"role: [both\n", "not valid YAML"},
           {"parallel:\n\ttp: 2\n", "in '\\x09tp: 2'"},
           {"secret_file:\n", "no value"},
           {"parallel: {tp: }\n", "no value"},
           {"parallel: {tp: {a: 1}}\n", "nested too deeply"},
           {"- role\n", "key: value"}}) {
    EXPECT_TRUE(refusesToStart({"--config", ScratchFile(text).path()}, 2, phrase, small));
  }
}

TEST(Settings, FlagsWinOverVariablesAndVariablesOverTheFile) {
  ScratchFile const config(
      "\xEF\xBB\xBF# A comment\r\nrole: context\r\nblock_size: 8\r\nrevision: file\r\nchecksum: True\r\n");
  Serve const server({"--role", "generation"},
                     {"KVFERRY_CONFIG=" + config.path(), "KVFERRY_ROLE=both", "KVFERRY_BLOCK_SIZE=4",
                      "KVFERRY_SERVICE_PORT=80", "KVFERRY_TEST_DATA=x"});
  auto const status = server.get("/v1/status");
  EXPECT_EQ(status["role"], "generation");
  EXPECT_EQ(status["block_size"], 4);
  EXPECT_EQ(status["revision"], "file");
  EXPECT_NE(server.process.log().find("KVFERRY_SERVICE_PORT"), std::string::npos);
  EXPECT_EQ(server.process.log().find("KVFERRY_TEST_DATA"), std::string::npos);
}

TEST(Settings, WithCompressionOffAtOneEndEveryByteIsOnTheWire) {
  ScratchFile const config("compression: off\npath: tcp\n");
  Serve const context({"--config", config.path()});
  Serve const generation({}, {"KVFERRY_COMPRESSION=on"});
  auto const source = context.fill({{"num_tokens", 100}}, std::string(51200, '\0'));
  auto const fetched = generation.fetch({{"tickets", {context.post(source + "/offer")["ticket"]}}});
  EXPECT_EQ(fetched["wire_bytes"], 51200);
  EXPECT_EQ(fetched["fetch"]["wire_bytes"], 51200);
  EXPECT_EQ(generation.get("/v1/status")["fetches"]["wire_bytes"], 51200);
}

TEST(Settings, ATopologyInTheFileTakesYamlsListsAndBooleans) {
  ScratchFile const config("parallel:\n  tp: 2\n  stages: [1, 3]\n  attention_dp: True\n");
  auto const status = Serve({"--config", config.path()}).get("/v1/status");
  EXPECT_EQ(status["parallel"], Topology::parse("tp=2,stages=1:3,attention_dp=1").toString());
}

TEST(Settings, CrossTokensSizeTheCrossGroup) {
  std::vector<PartSpec> const key{{"k", 1, 16, "bf16"}};
  ScratchFile const model(CacheSpec{"", "", 1, {{"self", {0}, key}, {"cross", {0}, key, Retention::Cross}}}.toJson());
  Serve const server(
      {"--model", model.path(), "--cache-tokens", "64", "--request-tokens", "64", "--cross-tokens", "4096"});
  auto const sequence = server.post("/v1/sequences", {{"num_tokens", 64}, {"cross_tokens", 4096}});
  EXPECT_EQ(sequence["block_tables"][1].size(), 256U);
  EXPECT_EQ(server.get("/v1/status")["blocks"]["free"], 0);
}

TEST(Settings, ALauncherGivesTheRankAndOffsetsThePorts) {
  for (auto const& launcher :
       {Words{"OMPI_COMM_WORLD_RANK=3", "OMPI_COMM_WORLD_SIZE=4", "OMPI_COMM_WORLD_LOCAL_RANK=1"},
        Words{"SLURM_PROCID=3", "SLURM_STEP_NUM_TASKS=4", "SLURM_LOCALID=1"},
        Words{"RANK=3", "WORLD_SIZE=4", "LOCAL_RANK=1"}}) {
    // No other test uses this loopback address, so the port stays free.
    auto const free = detail::Listener({"127.0.6.1"}, false).address();
    auto const before = fmt::format("127.0.6.1:{}", free.port - 1);
    Serve const server({"--parallel", "tp=4", "--http", before, "--advertise", "localhost:9000"}, launcher);
    EXPECT_EQ(server.ready["rank"], 3);
    EXPECT_EQ(server.ready["http"], free.toString());
    EXPECT_EQ(Client(server.url).descriptor().address, "localhost:9001");
    EXPECT_EQ(Serve({"--parallel", "tp=4", "--rank", "2"}, launcher).ready["rank"], 2);
  }
}

TEST(Settings, AFileThatWouldExhaustTheParserIsRefusedByName) {
  std::string laughs = "a0: &a0 [x, x]\n";
  for (int i = 1; i < 40; ++i) laughs += fmt::format("a{0}: &a{0} [*a{1}, *a{1}]\n", i, i - 1);
  for (auto const& [text, phrase] : std::vector<std::pair<std::string, std::string>>{
           {"{\"role\": \"context\"},\n", ":1: not valid YAML: there is a stray comma"},
           {",", "stray comma"},
           {"role: both\n---\n,\n", ":3: not valid YAML: there is a stray comma"},
           {"\"role\": \"both\",\n\"lanes\": 1\n", "not valid YAML"},
           {laughs, "aliases"},
           {"revision: &a " + std::string(500'000, 'x') + "\nrequire_links: [" + repeated("*a,", 4000) + "]",
            "aliases"},
           {"parallel: &a [*a]\n", "inside the value"},
           {"role: " + std::string(5000, '['), "nested too deeply"},
           {repeated("- ", 5000), "nested too deeply"},
           {std::string(1'000'000, '['), "too many brackets"},
           {repeated("---\n", 200'000), "more than 4096 values"},
           {repeated("# comment\n", 110'000), "1 MiB"},
           {std::string("role: both\n\0\0\x01", 14), "text"}}) {
    ScratchFile const config(text);
    EXPECT_TRUE(refusesToStart({"--config", config.path()}, 2, phrase)) << text.substr(0, 40);
    EXPECT_TRUE(refusesToStart({"--config", config.path()}, 2, config.path())) << text.substr(0, 40);
  }
}

TEST(Settings, HowAFileWasSavedChangesNothing) {
  std::string utf16 = "\xFF\xFE";
  for (char const c : std::string_view("role: context\r\nblock_size: 8\r\n")) utf16 += {c, '\0'};
  for (auto const& bytes :
       Words{utf16, "# Old line ends\rrole: context\rblock_size: 8\r", "# Caf\xE9\nrole: context\nblock_size: 8"}) {
    auto const status = Serve({"--config", ScratchFile(bytes).path()}).get("/v1/status");
    EXPECT_EQ(status["role"], "context");
    EXPECT_EQ(status["block_size"], 8);
  }
}

/// Only what this machine lacks, or a test may not take, is overridden.
json statusFromFrozenConfig(std::string const& name, Words const& overrides) {
  Process server(Serve::commandWith(Words{"--config", KVFERRY_TEST_CONFIGS "/" + name} + overrides));
  Client client(json::parse(server.readLine()).at("http").get<std::string>(), {.secret = "0123456789abcdef"});
  return json::parse(client.request("GET", "/v1/status"));
}

TEST(Settings, TheFilesOfTheFirstReleaseStillLoad) {
  auto const manual = statusFromFrozenConfig("manual.yaml", {"--memory=host", "--cache-size=32MiB"});
  EXPECT_EQ(manual["role"], "context");
  EXPECT_EQ(manual["parallel"], "tp=2");
  EXPECT_EQ(manual["spec"]["layers"], 32);

  ScratchFile const secret("0123456789abcdef");
  auto const every = statusFromFrozenConfig("every-key.yaml", {"--secret-file", secret.path()});
  EXPECT_EQ(every["role"], "generation");
  EXPECT_EQ(every["revision"], "2026-01: tuned");
  EXPECT_EQ(every["parallel"], Topology::parse("tp=2,stages=1:3").toString());
  EXPECT_EQ(every["rank"], 3);
  EXPECT_EQ(every["blocks"]["total"], 256 / 8);
  EXPECT_EQ(every["staging"]["chunk_bytes"], 128_KiB);
  EXPECT_EQ(Descriptor::parse(every["descriptor"].get<std::string>()).address, "localhost:7401");

  auto const asJson = statusFromFrozenConfig("as-json.json", {"--cache-size=32MiB"});
  EXPECT_EQ(asJson["block_size"], 32);
  EXPECT_EQ(asJson["spec"]["layers"], 2);
}

}  // namespace
}  // namespace kvferry::test
