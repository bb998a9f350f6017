#pragma once

#include <exception>
#include <map>
#include <optional>

#include "http/reactor.hpp"
#include "kvferry/detail/work_queue.hpp"

namespace kvferry::server {

/// Does the slow part of requests on a thread of its own, so that the reactor stays free to answer probes.
///
/// It begins one only when the reactor has finished with the one before, so that one result at a time takes memory. The
/// smallest goes first, so that ordinary prompts do not wait behind huge ones. For the reactor's thread only.
class RequestWorker {
 public:
  struct Work {
    Task work;  ///< Called on the worker's thread, but destroyed on the reactor's.
    std::function<void(std::exception_ptr const& thrownByWork)> done;

    /// If set, it is called on the reactor's thread when the turn has come, and false drops the job.
    std::function<bool()> begin;
  };

  RequestWorker(Reactor& reactor, std::string const& threadName);

  void add(Bytes size, Work job);

 private:
  void beginNext();
  void finishCurrent();

  Reactor& reactor_;
  std::multimap<Bytes, Work> waiting_;
  std::optional<Work> current_;
  std::exception_ptr thrown_;  ///< By its work. The worker's thread has it until that has ended.
  detail::WorkQueue thread_;   ///< Last, so that it is joined before `current_` goes.
};

}  // namespace kvferry::server
