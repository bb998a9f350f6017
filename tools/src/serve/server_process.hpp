#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kvferry/detail/child_process.hpp"
#include "kvferry/error.hpp"

namespace kvferry::tools {

/// `kvferry serve` as a child process, which is killed when this object ends.
class ServerProcess {
 public:
  /// Returns at once, so that several can start together. `name` is for messages, as in "a local server".
  /// Unless `flags` say otherwise, it takes free ports on loopback, and logs only warnings and errors.
  ServerProcess(std::string name, std::vector<std::string> flags);

  /// Waits until the server is ready, and returns the address of its HTTP API. Call it once.
  std::string awaitUrl(Duration timeout);

  /// Asks the server to drain, and returns an error unless it exits cleanly within `timeout`.
  std::optional<Error> stop(Duration timeout);

  /// Ends it as a crash would.
  void kill() { process_->kill(); }

 private:
  std::string name_;
  detail::FileDescriptor output_;
  std::optional<detail::ChildProcess> process_;
};

}  // namespace kvferry::tools
