#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>

#include "kvferry/detail/sharing.hpp"
#include "kvferry/detail/work_queue.hpp"
#include "machine/actions.hpp"
#include "runtime/tuning.hpp"

namespace kvferry::detail::transceiver {

/// Maps and unmaps senders' pools on a thread of its own, since either can take seconds.
class Mapper {
 public:
  /// Given the mapping, or null and the reason.
  using Callback = std::function<void(std::shared_ptr<Mapping const>, std::string const&)>;

  Mapper(Layout const& layout, Tuning const& tuning, std::string socketDir,
         std::function<void(std::exception_ptr)> onError);

  /// Waits for the mapping in progress, and for the unmapping of those that have been dropped.
  ~Mapper();

  void map(wire::Welcome welcome, Callback callback);

 private:
  std::shared_ptr<Mapping const> open(wire::Welcome const& welcome);
  void planAcrossPcie(Mapping& mapping, Layout const& sender) const;
  std::unique_ptr<Import> openBoard(std::string const& reference) const;
  std::shared_ptr<void> pinOwnPool(Memory gpu);

  Layout const& layout_;
  Tuning const& tuning_;
  std::string const socketDir_;
  std::map<int, std::weak_ptr<void>> pins_;
  std::atomic<bool> closing_ = false;
  std::shared_ptr<WorkQueue> queue_;  ///< Shared with the mappings.
};

}  // namespace kvferry::detail::transceiver
