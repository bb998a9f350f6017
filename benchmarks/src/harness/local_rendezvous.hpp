#pragma once

#include <optional>
#include <string>

#include "kvferry/detail/system.hpp"

namespace kvferry::benchmarks {

/// Tells rank 0's address to this user's processes on this host, by the name of the launcher's job.
class LocalRendezvous {
 public:
  LocalRendezvous(std::string const& job, std::string address);

  /// Answers the ranks that are waiting in lookUp().
  void serve() const;

  /// Nothing if rank 0 has not started yet.
  static std::optional<std::string> lookUp(std::string const& job);

 private:
  detail::FileDescriptor listener_;
  std::string address_;
};

}  // namespace kvferry::benchmarks
