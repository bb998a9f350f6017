#include <yaml-cpp/yaml.h>

#include <fstream>
#include <map>
#include <sstream>

#include "commands.hpp"
#include "kvferry/detail/server.hpp"
#include "server/private_network.hpp"
#include "tools/program.hpp"

namespace kvferry::test {
namespace {

namespace fs = std::filesystem;

fs::path sourceFile(char const* name) { return fs::path(KVFERRY_TEST_SOURCE) / name; }

/// How a file under docker/ starts one server.
struct Launch {
  Words arguments;  ///< "serve", and then flags as --NAME=VALUE.
  Words variables;

  /// Compose's ${NAME:-DEFAULT} gives its default.
  void addVariables(YAML::Node const& map) {
    for (auto const& item : map) {
      auto value = item.second.Scalar();
      if (value.starts_with("${")) value = value.substr(0, value.size() - 1).substr(value.find(":-") + 2);
      variables.push_back(item.first.Scalar() + "=" + value);
    }
  }

  /// Each setting as serve's own parser takes it.
  std::map<std::string, std::string> settings() const {
    auto flags = Words(arguments.begin() + 1, arguments.end());
    for (auto variable : variables) {
      auto const name = variable.begin() + static_cast<long>(variable.find('='));
      std::transform(variable.begin(), name, variable.begin(), [](char c) { return c == '_' ? '-' : std::tolower(c); });
      flags.push_back("--" + variable.substr(std::string_view("KVFERRY_").size()));
    }
    tools::Command serve;
    tools::declareServe(serve);
    std::map<std::string, std::string> found;
    for (auto const& flag : flags) {
      auto const name = flag.substr(0, flag.find('='));
      auto* const option = serve.find(name);
      if (option == nullptr) throw std::runtime_error("serve has no " + name);
      option->set(found[name] = flag.substr(name.size() + 1));
    }
    return found;
  }
};

/// Only what this machine lacks, or a test may not take, is overridden: addresses, memory and the secret's place.
void expectToServe(Launch const& launch, std::string const& role, std::string const& httpPort = "8400") {
  auto const settings = launch.settings();
  EXPECT_EQ(settings.at("--role"), role);
  EXPECT_TRUE(settings.at("--http").ends_with(":" + httpPort));
  EXPECT_TRUE(settings.contains("--secret-file"));

  ScratchFile const secret(kSecret);
  Server server(kvferry(launch.arguments) + Words{"--listen=127.0.0.1:0", "--http=127.0.0.1:0", "--memory=host",
                                                  "--rank=0", "--cache-size=32MiB", "--secret-file=" + secret.path()},
                launch.variables);
  EXPECT_EQ(Finished({"curl", "-fs", "--noproxy", "*", "http://" + server.http + "/readyz"}).exitCode, 0);

  // By the name that others use for it, and with what the file tells them to print.
  EXPECT_FALSE(settings.contains("--insecure") || settings.contains("--allow-plain-http"));
  auto const name = settings.contains("--advertise") ? settings.at("--advertise") : "kvferry.default.svc";
  ScratchFile const certificate(Finished(kvferry({"certificate", "--secret-file", secret.path()})).out);
  Finished const scrape({"curl", "-fsS", "--noproxy", "*", "--cacert", certificate.path(), "--connect-to",
                         "::" + server.http, "--oauth2-bearer", detail::bearerToken(kSecret),
                         "https://" + name + "/metrics"});
  EXPECT_EQ(scrape.exitCode, 0) << scrape.err;
  EXPECT_EQ(server.stop(), 0);
  EXPECT_FALSE(mentions(server.process.log(), "unknown variable"));
}

TEST(Deployment, ComposeStartsTwoServersThatShareAFolder) {
  auto const services = YAML::LoadFile(sourceFile("docker/compose.yaml"))["services"];
  auto const onGpus = YAML::LoadFile(sourceFile("docker/compose.cuda.yaml"))["services"];
  EXPECT_EQ(services.size(), 3U);
  EXPECT_EQ(onGpus.size(), 2U);
  for (auto const* role : {"context", "generation"}) {
    auto const common = services[role]["<<"];
    Launch launch{services[role]["command"].as<Words>()};
    launch.addVariables(common["environment"]);
    launch.addVariables(onGpus[role]["environment"]);
    EXPECT_EQ(launch.settings().at("--advertise"), role);
    EXPECT_EQ(launch.settings().at("--secret-file"), "/run/secrets/" + common["secrets"][0].Scalar());
    auto const folder = launch.settings().at("--socket-dir");
    EXPECT_EQ(common["volumes"][0].Scalar(), "sockets:" + folder);
    EXPECT_EQ(countOf(readFile(sourceFile("docker/Dockerfile")), "-o kvferry -g kvferry " + folder + "\n"), 2U);
    ScratchFolder const volume;
    launch.arguments.push_back("--socket-dir=" + volume.path());
    EXPECT_EQ(launch.settings().at("--directory"), "redis://directory:6379");
    EXPECT_TRUE(services["directory"]["image"]);
    launch.arguments.emplace_back("--directory=redis://127.0.0.1:1");
    expectToServe(launch, role);
  }
}

/// What Kubernetes does with $(NAME), for the container's first variable, which is the pod's address.
Words argumentsInPod(YAML::Node const& container, std::string const& address) {
  auto arguments = container["args"].as<Words>();
  auto const placeholder = "$(" + container["env"][0]["name"].Scalar() + ")";
  for (auto& word : arguments) {
    if (auto const at = word.find(placeholder); at != std::string::npos) word.replace(at, placeholder.size(), address);
  }
  return arguments;
}

TEST(Deployment, KubernetesStartsServers) {
  auto const documents = YAML::LoadAllFromFile(sourceFile("docker/kubernetes.yaml"));
  ASSERT_EQ(documents.size(), 3U);
  for (auto const& deployment : {documents[1], documents[2]}) {
    auto const pod = deployment["spec"]["template"];
    auto const container = pod["spec"]["containers"][0];
    Launch launch{argumentsInPod(container, "127.0.0.1")};
    launch.addVariables(documents[0]["data"]);
    EXPECT_TRUE(launch.settings().at("--secret-file").starts_with(container["volumeMounts"][0]["mountPath"].Scalar()));
    expectToServe(launch, pod["metadata"]["labels"]["role"].Scalar(), container["ports"][1]["containerPort"].Scalar());
  }
}

/// The manifests' own addresses and ports, in a pod with an address of either family.
class InAPod : public InPrivateNetwork, public testing::WithParamInterface<bool> {
 protected:
  void SetUp() override {
    InPrivateNetwork::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    if (!addIpv6()) GTEST_SKIP() << "this machine has no IPv6";
  }

  /// Whether a test chunk comes from the pod's port, and its tickets name that.
  void expectToBeReachedAt(std::string const& port) const {
    Finished const doctor(kvferry({"doctor", "--json", "--memory=host", "--path=tcp", "--peer", host + ":" + port}),
                          {secretFile});
    ASSERT_EQ(doctor.exitCode, 0) << doctor.out << doctor.err;
    EXPECT_EQ(doctor.parsed().at("peer").at("advertised"), host + ":" + port);
    EXPECT_EQ(doctor.parsed().at("peer").at("link"), "tcp");
  }

  std::string const address = GetParam() ? kOuterIpv6 : kOuterIpv4;
  std::string const host = GetParam() ? "[" + address + "]" : address;
  ScratchFile const secret{kSecret};
  std::string const secretFile = "KVFERRY_SECRET_FILE=" + secret.path();
};

INSTANTIATE_TEST_SUITE_P(, InAPod, testing::Bool(), [](auto const& ipv6) { return ipv6.param ? "Ipv6" : "Ipv4"; });

TEST_P(InAPod, AServerAnswersTheKubeletTheSchedulerAndItsPeers) {
  auto const documents = YAML::LoadAllFromFile(sourceFile("docker/kubernetes.yaml"));
  ScratchFile const certificate(Finished(kvferry({"certificate"}), {secretFile}).out);
  for (auto const& deployment : {documents.at(1), documents.at(2)}) {
    auto const container = deployment["spec"]["template"]["spec"]["containers"][0];
    Launch launch{argumentsInPod(container, address)};
    launch.addVariables(documents[0]["data"]);
    Server server(
        kvferry(launch.arguments) + Words{"--memory=host", "--cache-size=32MiB", "--secret-file=" + secret.path()},
        launch.variables);
    auto const port = ":" + container["ports"][1]["containerPort"].Scalar();
    Words const curl{"curl", "-fsSg", "--noproxy", "*"};
    EXPECT_EQ(Finished(curl + Words{"http://" + host + port + "/readyz"}).exitCode, 0);
    Finished const scrape(curl + Words{"--cacert", certificate.path(), "--oauth2-bearer", detail::bearerToken(kSecret),
                                       "https://" + host + port + "/metrics"});
    EXPECT_EQ(scrape.exitCode, 0) << scrape.err;
    // An engine in the pod, and kubectl exec, come over loopback.
    EXPECT_EQ(Finished(kvferry({"status", "127.0.0.1" + port}), {secretFile}).exitCode, 0);
    expectToBeReachedAt(container["ports"][0]["containerPort"].Scalar());
    EXPECT_EQ(server.stop(), 0);
  }
}

TEST_P(InAPod, TheAddressesThatVllmIsGivenReachATransceiver) {
  auto const documents = YAML::LoadAllFromFile(sourceFile("docker/kubernetes-vllm.yaml"));
  for (auto const& deployment : {documents.at(0), documents.at(2)}) {
    auto const container = deployment["spec"]["template"]["spec"]["containers"][0];
    auto const argument = argumentsInPod(container, address).at(0);
    auto const options = json::parse(argument.substr(argument.find('{'))).at("kv_connector_extra_config");
    Words flags;
    for (auto const& [name, value] : options.items()) flags.push_back("--" + name + "=" + value.get<std::string>());
    Server server(serveCommand(flags), {secretFile});
    expectToBeReachedAt(container["ports"][1]["containerPort"].Scalar());
    EXPECT_EQ(server.stop(), 0);
  }
}

TEST(Deployment, SbatchStartsServers) {
  fs::path const folder = testing::TempDir() + "kvferry-" + detail::randomId();
  fs::create_directory(folder);
  auto const mock = [&](char const* name, char const* script) {
    std::ofstream(folder / name) << "#!/bin/sh\n" << script << '\n';
    fs::permissions(folder / name, fs::perms::owner_all);
  };
  mock("scontrol", "echo node-a; echo node-b");
  mock("srun", R"(while [ "$1" != kvferry ]; do shift; done; shift; printf '%s\n' "$@"; env | grep ^KVFERRY_)");
  std::ofstream(folder / ".kvferry-secret") << kSecret;
  Finished const job({"env", "-C", folder, "bash", sourceFile("docker/pair.sbatch")},
                     {"PATH=" + folder.string() + ":" + programFolder().string() + ":/usr/bin:/bin",
                      "HOME=" + folder.string(), "SLURM_JOB_ID=7", "SLURM_JOB_NODELIST=node-[a-b]"});
  EXPECT_EQ(job.exitCode, 0) << job.err;
  EXPECT_EQ(readFile(folder / "kvferry-7.pem"), detail::authorityCertificate(kSecret));

  for (auto const& [role, node] : std::map<std::string, std::string>{{"context", "node-a"}, {"generation", "node-b"}}) {
    Launch launch;
    std::istringstream lines(readFile(folder / (role + "-7.jsonl")));
    for (std::string line; std::getline(lines, line);) {
      (line.starts_with("KVFERRY_") ? launch.variables : launch.arguments).push_back(line);
    }
    ASSERT_FALSE(launch.arguments.empty());
    EXPECT_EQ(launch.settings().at("--advertise"), node);
    expectToServe(launch, role);
  }
  fs::remove_all(folder);
}

}  // namespace
}  // namespace kvferry::test
