#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <future>

#include "cli/secret_file.hpp"
#include "commands.hpp"
#include "doctor/report.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/system.hpp"
#include "serve/settings.hpp"

namespace kvferry::tools {
namespace {

/// The most steps that can each take a whole timeout, and time for drivers to start.
constexpr int kMostSteps = 24;
constexpr Duration kStartUp = std::chrono::seconds(30);

struct DoctorArguments {
  std::vector<std::string> peers;
  TrialOptions trial;
  std::string secretFile;
  bool json = false;
};

/// The options that decide a path default to what a server started here would take from its variables and config file.
void adoptServerSettings(Command& doctor) {
  Command server;
  declareServe(server);
  for (auto& option : server.options()) option.store = [](std::string_view) {};
  for (auto const* name : {"--memory", "--path", "--data-interface", "--trusted-links", "--socket-dir"}) {
    if (!doctor.given(name)) server.find(name)->store = doctor.find(name)->store;
  }
  std::string config;
  server.find("--config")->store = [&config](std::string_view path) { config = path; };
  applyEnvironment(server);
  if (!config.empty()) applyConfigFile(server, config);
}

/// In a server's container these configure that server, and would make the local pair clash with it.
void dropServerVariables() {
  for (auto const& [name, value] : detail::variables()) {
    bool const isShared = name.starts_with("KVFERRY_SECRET") || name.starts_with("KVFERRY_LOG_");
    if (name.starts_with("KVFERRY_") && !isShared) ::unsetenv(name.c_str());
  }
}

Diagnosis diagnose(DoctorArguments const& arguments) {
  Diagnosis diagnosis{.inventory = takeInventory()};
  if (arguments.trial.memory) detail::cuda::require(*arguments.trial.memory);
  if (arguments.peers.empty()) {
    diagnosis.localPairs = tryLocalPairs(arguments.trial, diagnosis.inventory);
  } else {
    diagnosis.peer = checkPeer(arguments.peers[0], arguments.trial, diagnosis.inventory);
  }
  if (arguments.peers.size() == 2) {
    auto const timeout = arguments.trial.timeout;
    diagnosis.pair = checkPair(*diagnosis.peer, askPeer(arguments.peers[1], timeout), timeout);
  }
  return diagnosis;
}

int runDoctor(Command& command, DoctorArguments& arguments) {
  auto const timeout = arguments.trial.timeout;
  if (timeout <= Duration::zero() || timeout > std::chrono::hours(1)) {
    detail::fail(ErrorCode::InvalidArgument, "--timeout must be longer than 0, and at most an hour");
  }
  if (arguments.peers.size() > 2) {
    detail::fail(ErrorCode::InvalidArgument,
                 "give --peer once, or twice for a context rank and then a generation rank");
  }
  useSecretFile(arguments.secretFile);
  if (!arguments.peers.empty()) adoptServerSettings(command);
  dropServerVariables();

  // A call into a sick driver can neither time out nor be cancelled.
  auto work = std::async(std::launch::async, diagnose, std::cref(arguments));
  if (auto const limit = kStartUp + kMostSteps * timeout; work.wait_for(limit) != std::future_status::ready) {
    fmt::print(stderr, "kvferry: the checks did not end within {}: a GPU or RDMA driver, or DNS, does not answer\n",
               formatDuration(limit));
    std::_Exit(1);
  }
  auto const diagnosis = work.get();
  fmt::print("{}", arguments.json ? toJson(diagnosis) : toText(diagnosis));
  return diagnosis.healthy() ? 0 : 1;
}

}  // namespace

void declareDoctor(Command& command) {
  command.name = "doctor";
  command.help = "Check this machine, which path a peer would get, or whether two peers agree";
  command.footer =
      "With no --peer it moves a request between two servers on loopback, over each path. With two it also compares "
      "their secrets, models, layouts and paths. It exits with 1 if a peer or the pair "
      "cannot be used, or a path fails. With --peer, the options that decide the path default to a server's KVFERRY_* "
      "variables and the file that KVFERRY_CONFIG names.\n"
      "Example, on a generation host: kvferry doctor --peer context-0:7400 --peer generation-0:7400";
  auto& arguments = command.keep<DoctorArguments>();
  auto& trial = arguments.trial;
  command.option("--peer", arguments.peers,
                 "Where a server or an engine's worker listens. Twice: context, then generation",
                 textSyntax("HOST:PORT"));
  command.option("--memory", trial.memory, "Where the cache would be. By default on a GPU, if both ends have one");
  command.option("--path", trial.path, "Try only this: auto, direct, tcp, ucx, ucx-tcp or nccl");
  command.option("--data-interface", trial.transceiver.dataInterface, "UCX's RDMA ports and interfaces, for --peer");
  command.option("--trusted-links", trial.transceiver.trustedLinks,
                 "Links that may carry the cache in clear, for --peer", linksSyntax());
  command.option("--socket-dir", trial.transceiver.socketDir, "The folder that this side shares with the peer",
                 textSyntax("DIR"));
  command.option("--secret-file", arguments.secretFile, "The peer's secret. Or set KVFERRY_SECRET", textSyntax("FILE"));
  command.option("--timeout", trial.timeout, "For each step");
  command.flag("--json", arguments.json, "Print JSON");
  command.run = [&command, &arguments] { return runDoctor(command, arguments); };
}

}  // namespace kvferry::tools
