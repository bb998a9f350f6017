#include "support/child.hpp"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "kvferry/detail/fail.hpp"
#include "support/expect.hpp"

namespace kvferry::test {
namespace {

Words environmentFor(Child::Options const& options) {
  Words environment = options.variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    std::string_view const setting = *entry;
    auto const name = setting.substr(0, setting.find('=') + 1);
    bool const hidden = !options.hidden.empty() && name.starts_with(options.hidden);
    auto const overrides = [&](std::string const& given) { return given.starts_with(name); };
    if (!hidden && std::ranges::none_of(options.variables, overrides)) environment.emplace_back(setting);
  }
  return environment;
}

std::vector<char*> pointersTo(Words const& words) {
  std::vector<char*> pointers;
  for (auto const& word : words) pointers.push_back(const_cast<char*>(word.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

Child::Child(Options const& options) {
  auto const environment = environmentFor(options);
  auto const arguments = pointersTo(options.command);
  auto const variables = pointersTo(environment);
  SocketPair untilExec(SOCK_STREAM);
  pid_ = ::fork();
  if (pid_ < 0) detail::failSystem("cannot fork");
  if (pid_ == 0) {
    ::setpgid(0, 0);
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (options.input >= 0) ::dup2(options.input, STDIN_FILENO);
    if (options.output >= 0) ::dup2(options.output, STDOUT_FILENO);
    if (options.errors >= 0) ::dup2(options.errors, STDERR_FILENO);
    ::execvpe(arguments[0], arguments.data(), variables.data());
    ::_exit(127);
  }
  // Until it execs, the child shares our sockets and pages, which a test may be about to close or count.
  untilExec.theirs = {};
  readLineFrom(untilExec.ours);
}

void Child::signal(int number) const {
  if (!exitCode_) ::kill(pid_, number);
}

void Child::kill() {
  if (exitCode_) return;
  ::kill(-pid_, SIGKILL);
  signal(SIGKILL);
  reap(0);
}

void Child::suspend() const {
  signal(SIGSTOP);
  siginfo_t info{};
  ::waitid(P_PID, pid_, &info, WSTOPPED | WEXITED | WNOWAIT);
}

std::optional<int> Child::wait(Duration limit) {
  eventually([&] { return reap(WNOHANG); }, std::chrono::ceil<std::chrono::milliseconds>(limit));
  return exitCode_;
}

bool Child::reap(int flags) {
  if (int status = 0; !exitCode_ && ::waitpid(pid_, &status, flags) == pid_) {
    exitCode_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }
  return exitCode_.has_value();
}

SocketPair::SocketPair(int type) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, ends.data()) != 0) detail::failSystem("socketpair");
  ours = detail::FileDescriptor(ends[0]);
  theirs = detail::FileDescriptor(ends[1]);
}

std::optional<std::string> readLineFrom(detail::FileDescriptor const& input) {
  constexpr int kMinute = 60'000;
  pollfd readable{.fd = input.get(), .events = POLLIN};
  std::string line;
  for (char next = 0; TEMP_FAILURE_RETRY(::poll(&readable, 1, kMinute)) == 1 && ::read(input.get(), &next, 1) == 1;) {
    if (next == '\n') return line;
    line += next;
  }
  return std::nullopt;
}

}  // namespace kvferry::test
