#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kvferry/detail/system.hpp"

/// For kvferry's executables and tests. The library itself starts no process.
namespace kvferry::detail {

/// A process that is killed when this object, or the thread that made it, ends.
class ChildProcess {
 public:
  struct Options {
    std::vector<std::string> command;    ///< The first word is looked up in PATH.
    std::vector<std::string> variables;  ///< NAME=VALUE, on top of this process's,
    std::string_view hidden;             ///< less those whose names start with this.

    /// Its standard streams. -1 leaves it ours.
    int input = -1;
    int output = -1;
    int errors = -1;

    bool thisProgram = false;  ///< Runs this program again. `command` then holds only the arguments.
    bool ownGroup = false;     ///< Starts a process group, so that kill() takes its descendants too.
  };

  explicit ChildProcess(Options options);
  ChildProcess(ChildProcess const&) = delete;
  ChildProcess& operator=(ChildProcess const&) = delete;
  ~ChildProcess() { kill(); }

  pid_t pid() const { return pid_; }

  /// The exit code, or 128 plus a signal, if the process ends within `timeout`.
  std::optional<int> wait(Duration timeout);

  /// "exited with status 1" or "was killed by signal 9 (Killed)". Before wait() has seen it end, "did not exit".
  std::string describeExit() const;

  /// These do nothing once the process has been waited for. kill() waits for it.
  void signal(int number) const;
  void kill();

 private:
  pid_t pid_ = -1;
  bool ownGroup_;
  std::optional<int> status_;  ///< From waitpid().
};

/// The next line without its break. Nothing if the input ends or `timeout` passes first.
std::optional<std::string> readLineFrom(FileDescriptor const& input, Duration timeout = std::chrono::minutes(1));

}  // namespace kvferry::detail
