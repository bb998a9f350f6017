#include "harness/child_process.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <thread>

#include "kvferry/detail/fail.hpp"

namespace kvferry::tools {

using namespace std::chrono_literals;

ChildProcess::ChildProcess(Options const& options) {
  // The link still works after the file has been replaced, as by a rebuild.
  constexpr char const* kProgram = "/proc/self/exe";
  auto const name = std::filesystem::read_symlink(kProgram).string();
  std::vector<char const*> arguments{name.c_str()};
  for (auto const& argument : options.arguments) arguments.push_back(argument.c_str());
  arguments.push_back(nullptr);

  // getenv finds the first of two entries with one name.
  std::vector<char const*> variables;
  for (auto const& variable : options.variables) variables.push_back(variable.c_str());
  for (char** variable = environ; *variable != nullptr; ++variable) variables.push_back(*variable);
  variables.push_back(nullptr);

  detail::FileDescriptor writeEnd;
  if (options.captureOutput) {
    std::array<int, 2> ends{};
    if (::pipe2(ends.data(), O_CLOEXEC) != 0) detail::failSystem("cannot create a pipe");
    output_ = detail::FileDescriptor(ends[0]);
    writeEnd = detail::FileDescriptor(ends[1]);
  }

  auto const parent = ::getpid();
  pid_ = ::fork();
  if (pid_ < 0) detail::failSystem("cannot start a process");
  if (pid_ > 0) return;

  // Only async-signal-safe calls from here on.
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (writeEnd) ::dup2(writeEnd.get(), STDOUT_FILENO);
  if (::getppid() == parent) {
    ::execve(kProgram, const_cast<char**>(arguments.data()), const_cast<char**>(variables.data()));
  }
  ::_exit(127);
}

ChildProcess::~ChildProcess() {
  if (pid_ < 0 || status_) return;
  signal(SIGKILL);
  wait(10s);
}

std::optional<int> ChildProcess::wait(Duration timeout) {
  auto const deadline = Clock::now() + timeout;
  while (!status_) {
    int status = 0;
    if (::waitpid(pid_, &status, WNOHANG) != 0) {
      status_ = status;
    } else if (Clock::now() >= deadline) {
      break;
    } else {
      std::this_thread::sleep_for(2ms);
    }
  }
  return status_;
}

void ChildProcess::signal(int number) const {
  if (pid_ > 0 && !status_) ::kill(pid_, number);
}

std::optional<std::string> ChildProcess::readLine(Duration timeout) {
  auto const deadline = Clock::now() + timeout;
  std::string line;
  while (Clock::now() < deadline) {
    pollfd readable{.fd = output_.get(), .events = POLLIN};
    if (::poll(&readable, 1, 100) <= 0) continue;
    char next = 0;
    if (::read(output_.get(), &next, 1) != 1) break;
    if (next == '\n') return line;
    line += next;
  }
  return std::nullopt;
}

std::string describeExit(int status) {
  if (!WIFSIGNALED(status)) return fmt::format("exited with status {}", WEXITSTATUS(status));
  return fmt::format("was killed by signal {} ({})", WTERMSIG(status), ::strsignal(WTERMSIG(status)));
}

std::vector<std::string> ownArguments() {
  std::ifstream file("/proc/self/cmdline");
  std::vector<std::string> arguments;
  for (std::string argument; std::getline(file, argument, '\0');) arguments.push_back(argument);
  if (arguments.empty()) detail::fail(ErrorCode::System, "cannot read /proc/self/cmdline");
  arguments.erase(arguments.begin());
  return arguments;
}

}  // namespace kvferry::tools
