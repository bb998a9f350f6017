#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "kvferry/detail/allocation.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/mutex.hpp"
#include "kvferry/error.hpp"

namespace kvferry::benchmarks {

/// Carries chunks out to a ring of host buffers and back, in order, on a thread of its own. On a GPU that takes a
/// stream and a copy engine for each direction of PCIe, and no kernel. On the host it takes memcpy.
class StandInWire {
 public:
  /// Called on the wire's thread. An error is the GPU's, and ends all later chunks too.
  using Done = std::function<void(std::optional<Error> const&)>;

  struct Chunk {
    std::byte* to = nullptr;
    std::byte const* from = nullptr;
    Bytes bytes = 0;
    Done sent;     ///< If set, told once `from` has been read.
    Done arrived;  ///< If set, told after that, once `to` has been written.
  };

  explicit StandInWire(Memory memory);

  /// Carries what it has been given first.
  ~StandInWire();

  Memory memory() const { return memory_; }

  /// From any thread, without blocking.
  void carry(Chunk chunk);

 private:
  enum Direction : std::size_t { Out, Back };

  void run();
  bool admit(bool sleep);
  bool advance();
  void copy(Direction direction, std::size_t number, std::byte* to, std::byte const* from, Bytes bytes);
  bool isCopied(Direction direction, std::size_t number) const;
  std::byte* bufferOf(std::size_t number) const;
  void failAll(Error const& error);

  Memory const memory_;
  std::size_t const buffers_;
  std::shared_ptr<detail::Allocation> const ring_;
  std::vector<detail::cuda::Stream> streams_;  ///< By direction. None on the host.
  std::vector<detail::cuda::Event> events_;    ///< By buffer, then direction.

  detail::Mutex mutex_;
  std::condition_variable changed_;
  std::vector<Chunk> inbox_ KVFERRY_GUARDED_BY(mutex_);
  bool stopping_ KVFERRY_GUARDED_BY(mutex_) = false;

  // For the wire's thread. Pieces fit a buffer, and are numbered from the wire's start.
  std::deque<Chunk> pieces_;  ///< From number `arrived_` on.
  std::size_t started_ = 0;
  std::size_t turned_ = 0;  ///< Those that are on their way back, or have arrived.
  std::size_t arrived_ = 0;
  std::optional<Error> failure_;

  std::thread thread_;
};

}  // namespace kvferry::benchmarks
