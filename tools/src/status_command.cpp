#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <thread>

#include "cli/secret_file.hpp"
#include "commands.hpp"
#include "kvferry/client.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/text.hpp"
#include "status/snapshot.hpp"

namespace kvferry::tools {
namespace {

using detail::fail;

struct StatusArguments {
  std::string url;
  bool watch = false;
  bool json = false;
  Duration interval = std::chrono::seconds(1);
  std::optional<std::uint64_t> count;
  std::size_t holders = 20;
  Duration timeout = std::chrono::seconds(5);
  std::string secretFile;
  std::string tokenFile;
  std::string caFile;
  std::optional<bool> insecure;
};

/// Keeps what it last saw, for rates.
class StatusViewer {
 public:
  explicit StatusViewer(StatusArguments const& arguments)
      : arguments_(arguments), client_(arguments.url, optionsFrom(arguments)) {}

  std::string view() {
    auto const now = ask();
    auto text = arguments_.json ? now.toJson(last_) : now.toText(last_, arguments_.holders);
    last_ = now;
    return text;
  }

  bool hasSeenServer() const { return last_.has_value(); }

 private:
  static ClientOptions optionsFrom(StatusArguments const& arguments) {
    return {.token = arguments.tokenFile.empty() ? "" : detail::readSecretFile(arguments.tokenFile).front(),
            .timeout = arguments.timeout,
            .caFile = arguments.caFile,
            .insecure = arguments.insecure};
  }

  StatusSnapshot ask() {
    try {
      auto const status = client_.request("GET", "/v1/status");
      return {status, client_.request("GET", "/v1/holders")};
    } catch (Error const& error) {
      if (error.code() == ErrorCode::Unauthenticated) {
        fail(error.code(), "{} (set KVFERRY_SECRET, or give --secret-file, or --token-file and --ca-file)",
             error.what());
      }
      if (hasSeenServer() || (error.code() != ErrorCode::PeerLost && error.code() != ErrorCode::Protocol)) throw;
      fail(error.code(), "{} (give the server's --http address, not its --listen address)", error.what());
    }
  }

  StatusArguments const& arguments_;
  Client client_;
  std::optional<StatusSnapshot> last_;
};

/// Overwrites the last frame in place, which does not flicker, and cuts it to the window, which then does not scroll.
std::string redrawn(std::string const& frame) {
  winsize window{};
  if (::ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) != 0 || window.ws_row < 2 || window.ws_col < 2) {
    window = {.ws_row = 50, .ws_col = 160};
  }
  std::string screen = "\033[H";
  auto lines = detail::split(frame, '\n');
  lines.resize(std::min<std::size_t>(lines.size(), window.ws_row - 1U));
  for (auto const line : lines) screen += fmt::format("{}\033[K\n", line.substr(0, window.ws_col - 1U));
  return screen + "\033[J";
}

int watch(StatusViewer& viewer, StatusArguments const& arguments) {
  bool const terminal = !arguments.json && ::isatty(STDOUT_FILENO) != 0;
  for (std::uint64_t frames = 1;; ++frames) {
    std::string frame;
    bool answered = true;
    try {
      frame = viewer.view();
    } catch (Error const& error) {
      // Waiting will not cure a wrong token, but a server may be starting or restarting.
      bool const ourFault = error.code() == ErrorCode::Unauthenticated || error.code() == ErrorCode::InvalidArgument;
      if (ourFault && !viewer.hasSeenServer()) throw;
      answered = false;
      frame = arguments.json ? errorAsJson(error)
                             : fmt::format("Waiting for the server: {}\n", detail::printable(error.what(), 500));
    }
    fmt::print("{}", terminal ? redrawn(frame) : arguments.json ? frame : frame + '\n');
    if (std::fflush(stdout) != 0) detail::failSystem("cannot write to standard output");
    if (frames == arguments.count) return answered ? 0 : 1;
    std::this_thread::sleep_for(arguments.interval);
  }
}

int runStatus(StatusArguments const& arguments) {
  if (std::min(arguments.interval, arguments.timeout) < std::chrono::milliseconds(10)) {
    fail(ErrorCode::InvalidArgument, "--interval and --timeout must be at least 10 ms");
  }
  useSecretFile(arguments.secretFile);
  StatusViewer viewer(arguments);
  if (arguments.watch || arguments.count) return watch(viewer, arguments);
  fmt::print("{}", viewer.view());
  return 0;
}

}  // namespace

void declareStatus(Command& command) {
  command.name = "status";
  command.help = "Show a running server's blocks, transfers, peers and holders";
  command.footer = "Example: kvferry status http://127.0.0.1:8400 --watch";
  auto& arguments = command.keep<StatusArguments>();
  command.option("url", arguments.url, "The server's --http address").required = true;
  command.flag("--watch", arguments.watch, "Redraw until interrupted, through restarts of the server");
  command.option("--interval", arguments.interval, "Between views");
  command.option("--count", arguments.count, "Watch, and stop after this many views", numberSyntax<std::uint64_t>(1));
  command.option("--holders", arguments.holders, "How many of the oldest holders to list");
  command.flag("--json", arguments.json, "Print each view as one line of JSON");
  command.option("--timeout", arguments.timeout, "How long the server may be silent");
  command.option("--secret-file", arguments.secretFile, "The server's secret. Or set KVFERRY_SECRET",
                 textSyntax("FILE"));
  command.option("--token-file", arguments.tokenFile, "The server's bearer token, in place of its secret",
                 textSyntax("FILE"));
  command.option("--ca-file", arguments.caFile, "With a token, the authority to trust. Or set KVFERRY_CA_FILE",
                 textSyntax("FILE"));
  command.flag("--insecure", arguments.insecure, "Use plain HTTP beyond loopback, for a server with no secret");
  command.run = [&arguments] { return runStatus(arguments); };
}

}  // namespace kvferry::tools
