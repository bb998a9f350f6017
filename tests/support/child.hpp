#pragma once

#include <string>
#include <vector>

#include "kvferry/detail/child_process.hpp"

namespace kvferry::test {

using detail::readLineFrom;
using Words = std::vector<std::string>;

inline Words operator+(Words first, Words const& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// For talking to a child. Drop `theirs` once the child has it, or its end will not show.
struct SocketPair {
  explicit SocketPair(int type);

  detail::FileDescriptor ours;
  detail::FileDescriptor theirs;
};

/// A process in a group of its own, which has called exec by the time that it is constructed.
class Child : public detail::ChildProcess {
 public:
  explicit Child(Options options);

  /// Returns once the process has stopped.
  void suspend() const;

 private:
  Child(Options options, SocketPair untilExec);
};

}  // namespace kvferry::test
