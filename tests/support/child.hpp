#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kvferry/detail/system.hpp"

namespace kvferry::test {

using Words = std::vector<std::string>;

inline Words operator+(Words first, Words const& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// A process in a group of its own. It is killed when this object, or the thread that made it, ends.
class Child {
 public:
  struct Options {
    Words command;
    Words variables;          ///< NAME=VALUE, on top of this process's,
    std::string_view hidden;  ///< less those whose names start with this.

    /// Its standard streams. -1 leaves it ours.
    int input = -1;
    int output = -1;
    int errors = -1;
  };

  explicit Child(Options const& options);
  Child(Child const&) = delete;
  Child& operator=(Child const&) = delete;
  ~Child() { kill(); }

  pid_t pid() const { return pid_; }

  /// Does nothing once the process has been waited for.
  void signal(int number) const;

  /// These return once it has happened. The first takes the whole group.
  void kill();
  void suspend() const;

  /// The exit code, or 128 plus a signal, if the process ends within `limit`.
  std::optional<int> wait(Duration limit);

 private:
  bool reap(int flags);

  pid_t pid_ = -1;
  std::optional<int> exitCode_;
};

/// For talking to a child. Drop `theirs` once the child has it, or its end will not show.
struct SocketPair {
  explicit SocketPair(int type);

  detail::FileDescriptor ours;
  detail::FileDescriptor theirs;
};

/// The next line without its break. Nothing if the input ends first, or is silent for a minute.
std::optional<std::string> readLineFrom(detail::FileDescriptor const& input);

}  // namespace kvferry::test
