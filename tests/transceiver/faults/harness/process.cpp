#include "transceiver/faults/harness/process.hpp"

#include <sys/socket.h>

#include <deque>

#include "kvferry/detail/fail.hpp"

namespace kvferry::test {
namespace {

using detail::failSystem;

std::deque<std::unique_ptr<PeerProcess>>& spares() {
  static std::deque<std::unique_ptr<PeerProcess>> processes;
  return processes;
}

}  // namespace

PeerProcess::PeerProcess(Memory memory, Words environment)
    : sockets_(SOCK_SEQPACKET),
      child_({.command = {"/proc/self/exe", "--peer", memory.toString()},
              .variables = std::move(environment),
              .input = sockets_.theirs.get()}) {
  sockets_.theirs = {};
  timeval const patience{.tv_sec = kWatchdog / 1s};
  ::setsockopt(sockets_.ours.get(), SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
}

std::unique_ptr<PeerProcess> PeerProcess::withGpu() {
  while (spares().size() < 2) {
    // NCCL takes two ranks on one GPU only if they seem to be on two hosts. With few hardware queues, a stream that a
    // test blocks would hold up others too.
    spares().push_back(std::make_unique<PeerProcess>(
        Memory::cuda(0), Words{"NCCL_HOSTID=" + detail::randomId(), "NCCL_SOCKET_IFNAME=lo", "NCCL_RAS_ENABLE=0",
                               "CUDA_DEVICE_MAX_CONNECTIONS=32"}));
  }
  auto process = std::move(spares().front());
  spares().pop_front();
  return process;
}

void PeerProcess::keepSpare(std::unique_ptr<PeerProcess> process) { spares().push_front(std::move(process)); }

void PeerProcess::send(Command const& command) {
  if (::send(sockets_.ours.get(), &command, sizeof command, MSG_NOSIGNAL) < 0) failSystem("the peer process has died");
}

Reply PeerProcess::receive() {
  Reply reply;
  ssize_t size = 0;
  do {
    size = ::recv(sockets_.ours.get(), &reply, sizeof reply, 0);
  } while (size < 0 && errno == EINTR);
  if (size < 0 && errno == EAGAIN) throw std::runtime_error("the peer process hangs");
  if (size <= 0) throw std::runtime_error("the peer process has died");
  if (auto const* thrown = std::get_if<Thrown>(&reply)) throw std::runtime_error("peer: " + thrown->what.str());
  return reply;
}

std::optional<int> PeerProcess::finish() {
  ::shutdown(sockets_.ours.get(), SHUT_WR);
  return child_.wait(kWatchdog);
}

}  // namespace kvferry::test
