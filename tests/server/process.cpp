#include "server/process.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <fstream>
#include <sstream>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/socket.hpp"
#include "support/expect.hpp"

namespace kvferry::test {
namespace {

constexpr auto kPatience = std::chrono::minutes(1);

std::vector<char*> pointersTo(Words const& words) {
  std::vector<char*> pointers;
  for (auto const& word : words) pointers.push_back(const_cast<char*>(word.c_str()));
  return pointers;
}

}  // namespace

std::filesystem::path programFolder() { return std::filesystem::read_symlink("/proc/self/exe").parent_path(); }

std::string readFile(std::filesystem::path const& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

ScratchFile::ScratchFile(std::string const& content) : path_(testing::TempDir() + "kvferry-" + detail::randomId()) {
  std::ofstream(path_) << content;
}

ScratchFile::~ScratchFile() { ::unlink(path_.c_str()); }

Process::Process(Words const& command, Words const& variables) {
  auto arguments = pointersTo(command);
  auto environment = pointersTo(variables);
  for (char** entry = environ; *entry != nullptr; ++entry) {
    std::string_view const text = *entry;
    auto const overridden = [&](auto const& given) { return given.starts_with(text.substr(0, text.find('=') + 1)); };
    if (!text.starts_with("KVFERRY_") && std::ranges::none_of(variables, overridden)) environment.push_back(*entry);
  }
  arguments.push_back(nullptr);
  environment.push_back(nullptr);

  std::array<int, 2> pipe{};
  if (::pipe2(pipe.data(), O_CLOEXEC) != 0) detail::failSystem("cannot make a pipe");
  output_ = detail::FileDescriptor(pipe[0]);
  detail::FileDescriptor const input(pipe[1]);
  detail::FileDescriptor const log(::open(log_.path().c_str(), O_WRONLY | O_APPEND | O_CLOEXEC));
  pid_ = ::fork();
  if (pid_ < 0) detail::failSystem("cannot fork");
  if (pid_ > 0) return;
  ::setpgid(0, 0);
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  ::dup2(input.get(), STDOUT_FILENO);
  ::dup2(log.get(), STDERR_FILENO);
  ::execvpe(arguments[0], arguments.data(), environment.data());
  ::_exit(127);
}

Process::~Process() {
  if (!ended_) {
    ::kill(-pid_, SIGKILL);
    signal(SIGKILL);
    ::waitpid(pid_, nullptr, 0);
  }
  if (testing::Test::HasFailure()) std::fputs(log().c_str(), stderr);
}

void Process::signal(int number) const {
  if (!ended_) ::kill(pid_, number);
}

std::string Process::readLine() {
  std::string line;
  for (char next = 0;
       detail::awaitSocket(output_.get(), POLLIN, kPatience) != 0 && ::read(output_.get(), &next, 1) == 1;) {
    if (next == '\n') return line;
    line += next;
  }
  throw std::runtime_error("the process printed no line: " + log());
}

int Process::wait() {
  int status = 0;
  ended_ = eventually([&] { return ::waitpid(pid_, &status, WNOHANG) == pid_; }, kPatience);
  if (!ended_) throw std::runtime_error("the process did not end: " + log());
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace kvferry::test
