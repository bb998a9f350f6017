#include "faults/harness/process.hpp"

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <deque>

#include "kvferry/detail/fail.hpp"

namespace kvferry::test {
namespace {

using detail::failSystem;

std::vector<char*> pointersTo(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (auto& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

void inherit(std::vector<std::string>& environment) {
  for (char** entry = environ; *entry != nullptr; ++entry) {
    std::string_view const setting = *entry;
    auto const name = setting.substr(0, setting.find('=') + 1);
    if (std::ranges::none_of(environment, [&](auto const& each) { return each.starts_with(name); })) {
      environment.emplace_back(setting);
    }
  }
}

std::deque<std::unique_ptr<Process>>& spares() {
  static std::deque<std::unique_ptr<Process>> processes;
  return processes;
}

}  // namespace

Process::Process(Memory memory, std::vector<std::string> environment) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) failSystem("socketpair");
  socket_ = detail::FileDescriptor(ends[0]);
  detail::FileDescriptor const theirs(ends[1]);
  timeval const patience{.tv_sec = kWatchdog / 1s};
  ::setsockopt(socket_.get(), SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);

  std::vector<std::string> arguments{"/proc/self/exe", "--peer", memory.toString()};
  inherit(environment);
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDIN_FILENO);
  int const result = ::posix_spawn(&pid_, arguments[0].c_str(), &actions, nullptr, pointersTo(arguments).data(),
                                   pointersTo(environment).data());
  ::posix_spawn_file_actions_destroy(&actions);
  if (result != 0) failSystem("posix_spawn", result);
}

std::unique_ptr<Process> Process::withGpu() {
  while (spares().size() < 2) {
    // NCCL takes two ranks on one GPU only if they seem to be on two hosts. With few hardware queues, a stream that a
    // test blocks would hold up others too.
    spares().push_back(std::make_unique<Process>(
        Memory::cuda(0), std::vector<std::string>{"NCCL_HOSTID=" + detail::randomId(), "NCCL_SOCKET_IFNAME=lo",
                                                  "NCCL_RAS_ENABLE=0", "CUDA_DEVICE_MAX_CONNECTIONS=32"}));
  }
  auto process = std::move(spares().front());
  spares().pop_front();
  return process;
}

void Process::keepSpare(std::unique_ptr<Process> process) { spares().push_front(std::move(process)); }

void Process::send(Command const& command) {
  if (::send(socket_.get(), &command, sizeof command, MSG_NOSIGNAL) < 0) failSystem("the peer process has died");
}

Reply Process::receive() {
  Reply reply;
  ssize_t size = 0;
  do {
    size = ::recv(socket_.get(), &reply, sizeof reply, 0);
  } while (size < 0 && errno == EINTR);
  if (size < 0 && errno == EAGAIN) throw std::runtime_error("the peer process hangs");
  if (size <= 0) throw std::runtime_error("the peer process has died");
  if (auto const* thrown = std::get_if<Thrown>(&reply)) throw std::runtime_error("peer: " + thrown->what.str());
  return reply;
}

void Process::kill() {
  if (pid_ == 0) return;
  ::kill(pid_, SIGKILL);
  ::waitpid(std::exchange(pid_, 0), nullptr, 0);
}

void Process::suspend() {
  ::kill(pid_, SIGSTOP);
  siginfo_t info{};
  ::waitid(P_PID, pid_, &info, WSTOPPED | WEXITED | WNOWAIT);
}

void Process::resume() { ::kill(pid_, SIGCONT); }

int Process::finish() {
  ::shutdown(socket_.get(), SHUT_WR);
  char end = 0;
  if (::recv(socket_.get(), &end, 1, 0) != 0) ::kill(pid_, SIGKILL);
  int status = 0;
  ::waitpid(std::exchange(pid_, 0), &status, 0);
  return status;
}

}  // namespace kvferry::test
