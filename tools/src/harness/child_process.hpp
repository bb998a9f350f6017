#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kvferry/detail/system.hpp"

namespace kvferry::tools {

/// Another run of this program. It is killed when this object, or the thread that made it, ends.
class ChildProcess {
 public:
  struct Options {
    std::vector<std::string> arguments;  ///< Without the program's name.
    std::vector<std::string> variables;  ///< NAME=VALUE, on top of this process's.
    bool captureOutput = false;
  };

  explicit ChildProcess(Options const& options);
  ChildProcess(ChildProcess&& other) noexcept
      : pid_(std::exchange(other.pid_, -1)), status_(other.status_), output_(std::move(other.output_)) {}
  ChildProcess& operator=(ChildProcess&&) = delete;
  ~ChildProcess();

  /// The wait status, if the process ends within `timeout`.
  std::optional<int> wait(Duration timeout);

  /// Does nothing once the process has been waited for.
  void signal(int number) const;

  /// The next line of the captured output, or nothing if the output ends or `timeout` passes first.
  std::optional<std::string> readLine(Duration timeout);

 private:
  pid_t pid_ = -1;
  std::optional<int> status_;
  detail::FileDescriptor output_;
};

/// "exited with status 1" or "was killed by signal 9 (Killed)".
std::string describeExit(int status);

/// The arguments that this process was started with, without the program's name.
std::vector<std::string> ownArguments();

}  // namespace kvferry::tools
