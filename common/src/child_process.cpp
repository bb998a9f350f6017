#include "kvferry/detail/child_process.hpp"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <thread>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail {
namespace {

/// The array that exec takes.
std::vector<char*> pointersTo(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  return pointers;
}

}  // namespace

ChildProcess::ChildProcess(Options options) : ownGroup_(options.ownGroup) {
  // The link still works after the file has been replaced, as by a rebuild.
  constexpr char const* kThisProgram = "/proc/self/exe";
  if (options.thisProgram) options.command.insert(options.command.begin(), std::filesystem::read_symlink(kThisProgram));
  for (auto const& [name, value] : detail::variables()) {
    auto const overrides = [start = name + '='](std::string const& given) { return given.starts_with(start); };
    bool const hidden = !options.hidden.empty() && name.starts_with(options.hidden);
    if (!hidden && std::ranges::none_of(options.variables, overrides))
      options.variables.push_back(fmt::format("{}={}", name, value));
  }
  auto const arguments = pointersTo(options.command);
  auto const variables = pointersTo(options.variables);

  auto const parent = ::getpid();
  pid_ = ::fork();
  if (pid_ < 0) failSystem("cannot start a process");
  if (pid_ > 0) return;

  // Other threads may have held locks at the fork, so nothing from here on may allocate.
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (ownGroup_) ::setpgid(0, 0);
  if (options.input >= 0) ::dup2(options.input, STDIN_FILENO);
  if (options.output >= 0) ::dup2(options.output, STDOUT_FILENO);
  if (options.errors >= 0) ::dup2(options.errors, STDERR_FILENO);
  auto const* const program = options.thisProgram ? kThisProgram : arguments.front();
  if (::getppid() == parent) ::execvpe(program, arguments.data(), variables.data());
  ::_exit(127);
}

std::optional<int> ChildProcess::wait(Duration timeout) {
  auto const deadline = deadlineAfter(Clock::now(), timeout);
  while (!status_) {
    if (int status = 0; ::waitpid(pid_, &status, WNOHANG) != 0) {
      status_ = status;
    } else if (Clock::now() >= deadline) {
      return std::nullopt;
    } else {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
  return WIFSIGNALED(*status_) ? 128 + WTERMSIG(*status_) : WEXITSTATUS(*status_);
}

std::string ChildProcess::describeExit() const {
  if (!status_) return "did not exit";
  if (!WIFSIGNALED(*status_)) return fmt::format("exited with status {}", WEXITSTATUS(*status_));
  return fmt::format("was killed by signal {} ({})", WTERMSIG(*status_), ::strsignal(WTERMSIG(*status_)));
}

void ChildProcess::signal(int number) const {
  if (!status_) ::kill(pid_, number);
}

void ChildProcess::kill() {
  if (ownGroup_ && !status_) ::kill(-pid_, SIGKILL);
  signal(SIGKILL);
  wait(std::chrono::seconds(30));
}

std::optional<std::string> readLineFrom(FileDescriptor const& input, Duration timeout) {
  std::string line;
  for (auto const deadline = deadlineAfter(Clock::now(), timeout); Clock::now() < deadline;) {
    if (awaitSocket(input.get(), POLLIN, deadline - Clock::now()) == 0) break;
    char next = 0;
    if (::read(input.get(), &next, 1) != 1) break;
    if (next == '\n') return line;
    line += next;
  }
  return std::nullopt;
}

}  // namespace kvferry::detail
