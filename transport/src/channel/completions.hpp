#pragma once

#include <optional>
#include <vector>

#include "kvferry/detail/transport.hpp"

namespace kvferry::detail::transport {

/// Finished operations, kept until their lane can report them from outside any library's callback.
class Completions {
 public:
  void succeed(WireCompletion& done, Bytes bytes) { waiting_.push_back({&done, bytes, std::nullopt}); }
  void fail(WireCompletion& done, Error const& error) { waiting_.push_back({&done, 0, error}); }
  bool empty() const { return waiting_.empty(); }
  void swap(Completions& other) noexcept { waiting_.swap(other.waiting_); }

  /// Returns whether there were any. Those that are added meanwhile wait for the next call.
  bool deliver() {
    if (waiting_.empty()) return false;
    delivering_.clear();
    delivering_.swap(waiting_);
    for (auto const& entry : delivering_) entry.done->onWireDone(entry.bytes, entry.error);
    return true;
  }

 private:
  struct Entry {
    WireCompletion* done;
    Bytes bytes;
    std::optional<Error> error;
  };

  std::vector<Entry> waiting_;
  std::vector<Entry> delivering_;
};

}  // namespace kvferry::detail::transport
