#include "support/child.hpp"

#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>

#include "kvferry/detail/fail.hpp"

namespace kvferry::test {
namespace {

Child::Options inOwnGroup(Child::Options options) {
  options.ownGroup = true;
  return options;
}

}  // namespace

SocketPair::SocketPair(int type) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, ends.data()) != 0) detail::failSystem("socketpair");
  ours = detail::FileDescriptor(ends[0]);
  theirs = detail::FileDescriptor(ends[1]);
}

Child::Child(Options options) : Child(inOwnGroup(std::move(options)), SocketPair(SOCK_STREAM)) {}

Child::Child(Options options, SocketPair untilExec) : ChildProcess(std::move(options)) {
  // Until it execs, the child shares our sockets and pages, which a test may be about to close or count.
  untilExec.theirs = {};
  readLineFrom(untilExec.ours);
}

void Child::suspend() const {
  signal(SIGSTOP);
  siginfo_t info{};
  ::waitid(P_PID, pid(), &info, WSTOPPED | WEXITED | WNOWAIT);
}

}  // namespace kvferry::test
