#pragma once

#include <atomic>
#include <functional>

#include "http/reactor.hpp"
#include "kvferry/detail/allocation.hpp"
#include "kvferry/detail/copy.hpp"
#include "kvferry/detail/work_queue.hpp"
#include "kvferry/error.hpp"
#include "service/shard_cursor.hpp"

namespace kvferry::server {

/// Copies pieces of HTTP bodies to and from the pool, in order, on a thread of its own, so that a slow GPU never holds
/// up the reactor.
class PieceCopier {
 public:
  enum class Direction { IntoPool, OutOfPool };

  struct Piece {
    Direction direction = Direction::IntoPool;
    std::shared_ptr<Blocks const> blocks;  ///< Dropped before `done` is called.

    /// These two live as long as `done`. Cached runs are not copied, and the piece is scrambled by skipping them.
    std::span<ShardCursor::Run const> runs;
    std::byte* piece = nullptr;

    std::function<void(std::optional<Error> const&)> done;  ///< Called and destroyed on the reactor's thread.
  };

  using MakeCopier = std::function<std::unique_ptr<detail::Copier>(Memory)>;

  PieceCopier(
      Reactor& reactor, Layout const& layout, MakeCopier makeCopier = [](Memory memory) {
        return detail::Copier::create(memory, detail::Copier::Tables::Short);
      });
  ~PieceCopier() { stopping_ = true; }

  void add(Piece job);

 private:
  void run(Piece& job);
  void copy(Piece const& job);

  Reactor& reactor_;
  Layout const& layout_;
  MakeCopier makeCopier_;
  std::unique_ptr<detail::Copier> copier_;      ///< Null from a failure until the next copy.
  std::shared_ptr<detail::Allocation> pinned_;  ///< What a GPU's kernel reads or writes in place of the piece.

  std::atomic<bool> stopping_ = false;
  detail::WorkQueue thread_;  ///< Last, so that it is joined first.
};

}  // namespace kvferry::server
