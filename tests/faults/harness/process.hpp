#pragma once

#include <memory>
#include <string>
#include <vector>

#include "faults/harness/commands.hpp"
#include "kvferry/detail/system.hpp"

namespace kvferry::test {

/// Only a failing test waits this long.
inline constexpr Duration kWatchdog = 20s;

/// This program, started again as a peer, because CUDA does not survive a fork. It dies with its parent.
class Process {
 public:
  /// `environment` holds NAME=VALUE settings beyond our own.
  Process(Memory memory, std::vector<std::string> environment);
  Process(Process const&) = delete;
  Process& operator=(Process const&) = delete;
  ~Process() { kill(); }

  /// A process that has started CUDA already, if one is spare. That takes a second, so they are started ahead and
  /// used again.
  static std::unique_ptr<Process> withGpu();
  static void keepSpare(std::unique_ptr<Process> process);

  void send(Command const& command);

  /// Throws if the command did, or if the process died or hangs.
  Reply receive();

  int pid() const { return pid_; }

  /// These return once it has happened.
  void kill();
  void suspend();
  void resume();

  /// Lets the process end by itself, and returns its wait status, which tells of a sanitizer's findings.
  int finish();

 private:
  int pid_ = 0;
  detail::FileDescriptor socket_;
};

}  // namespace kvferry::test
