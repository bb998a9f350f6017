#pragma once

#include <csignal>
#include <memory>

#include "support/child.hpp"
#include "transceiver/faults/harness/commands.hpp"

namespace kvferry::test {

/// Only a failing test waits this long.
inline constexpr Duration kWatchdog = 20s;

/// This program, started again as a peer, because CUDA does not survive a fork.
class PeerProcess {
 public:
  /// `environment` holds NAME=VALUE settings beyond our own.
  PeerProcess(Memory memory, Words environment);

  /// A process that has started CUDA already, if one is spare. That takes a second, so they are started ahead and
  /// used again.
  static std::unique_ptr<PeerProcess> withGpu();
  static void keepSpare(std::unique_ptr<PeerProcess> process);

  void send(Command const& command);

  /// Throws if the command did, or if the process died or hangs.
  Reply receive();

  int pid() const { return child_.pid(); }
  void suspend() const { child_.suspend(); }
  void resume() const { child_.signal(SIGCONT); }

  /// Lets the process end by itself, and returns its exit code, which tells of a sanitizer's findings.
  std::optional<int> finish();

 private:
  SocketPair sockets_;
  Child child_;
};

}  // namespace kvferry::test
