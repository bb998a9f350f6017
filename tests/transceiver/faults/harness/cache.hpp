#pragma once

#include <atomic>
#include <deque>
#include <list>

#include "kvferry/detail/cuda.hpp"
#include "support/test_pool.hpp"
#include "transceiver/faults/harness/commands.hpp"

namespace kvferry::test {

/// A peer's pool, and the work that its engine queues on it. A request's bytes follow from its id.
/// For one thread at a time.
class WatchedCache {
 public:
  explicit WatchedCache(Setup const& setup);
  ~WatchedCache() { unblock(); }

  Layout const& layout() const { return layout_; }
  std::optional<Blocks> allocate(Tokens tokens);

  /// Overwrites the blocks, as their next user would. They are handed out as late as possible, and checked for stray
  /// writes then.
  void retire(Blocks blocks);

  /// With a blocker the bytes appear only behind it, and no other request may be in the pool when it opens.
  After write(Blocks const& blocks, std::string const& id, Selection const& selection, Blocker blocker);

  /// Work that stalls and then, if `wipes`, overwrites the whole pool.
  After block(Blocker blocker, bool wipes);

  /// Lets all stalled work run, and waits for it.
  void unblock();

  /// These return what is wrong, or nothing.
  std::string check(Blocks const& blocks, std::string const& id, Selection const& selection = {});
  std::string checkAllBut(std::vector<Blocks> const& inUse);

 private:
  enum class Work { None, Wipe, Restore };

  /// Where a region of the pool lies in the engine's own memory.
  struct Mirror {
    std::byte* pool;
    std::byte* tensor;
    Bytes size;
  };

  bool compresses(std::string const& id) const;
  void moveToTensors(Storage storage);
  void copyToTensors() const;
  void copyFromTensors() const;
  After queue(Blocker blocker, Work work);

  TestPool pool_;
  Layout layout_;
  bool compressible_;
  std::vector<std::shared_ptr<std::byte>> tensors_;
  std::vector<Mirror> mirrors_;

  std::size_t freeBlocks_;
  std::deque<Blocks> retired_;
  std::string strayWrite_;

  std::shared_ptr<std::atomic<bool>> open_ = std::make_shared<std::atomic<bool>>(false);
  Work hostWork_ = Work::None;
  std::shared_ptr<detail::Allocation> image_;  ///< What Restore copies over the pool.
  detail::cuda::Stream stream_;
  std::list<detail::cuda::Event> events_;
};

}  // namespace kvferry::test
