#include "service/piece_copier.hpp"

#include <cstring>

namespace kvferry::server {

// Only a failure to reach the reactor can escape a task, after which its request would never be answered.
PieceCopier::PieceCopier(Reactor& reactor, Layout const& layout, MakeCopier makeCopier)
    : reactor_(reactor),
      layout_(layout),
      makeCopier_(std::move(makeCopier)),
      copier_(makeCopier_(layout.memory)),
      thread_("kvferry-bodies", [](std::exception_ptr const&) { std::terminate(); }) {
  if (layout.memory.isCuda()) {
    pinned_ = detail::Allocation::plain(Memory::host(), ShardCursor::pieceBytes(layout.spec), layout.memory);
  }
}

void PieceCopier::add(Piece job) {
  thread_.post([this, job = std::move(job)]() mutable { run(job); });
}

void PieceCopier::run(Piece& job) {
  std::optional<Error> failure;
  try {
    if (stopping_) throw Error(ErrorCode::Closed, "the server has stopped");
    copy(job);
  } catch (Error const& error) {
    failure = error;
  } catch (std::exception const& error) {
    failure = Error(ErrorCode::Internal, error.what());
  }
  // Before the blocks are let go, since a failed copier may still be writing to them.
  if (failure) copier_.reset();
  job.blocks.reset();
  reactor_.post([done = std::exchange(job.done, nullptr), failure = std::exchange(failure, {})] { done(failure); });
}

void PieceCopier::copy(Piece const& job) {
  bool const intoPool = job.direction == Direction::IntoPool;
  auto* const dense = pinned_ ? pinned_->data() : job.piece;
  std::vector<detail::Box> boxes;
  Bytes offset = 0;
  Bytes size = 0;
  for (auto const& run : job.runs) {
    auto const* const source = job.piece + std::exchange(offset, offset + run.bytes);
    if (run.cached) continue;
    if (intoPool && dense + size != source) std::memmove(dense + size, source, run.bytes);
    size += run.bytes;
    boxes.push_back(run.box);
  }
  if (boxes.empty()) return;

  detail::Copy copy{boxes, detail::Paged{&layout_, job.blocks.get()}, detail::Dense{dense}};
  if (intoPool) std::swap(copy.source, copy.destination);
  if (!copier_) copier_ = makeCopier_(layout_.memory);
  copier_->run(copy);
  if (!intoPool && pinned_) std::memcpy(job.piece, dense, size);
}

}  // namespace kvferry::server
