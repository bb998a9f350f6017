#include "machine/outbox.hpp"

#include <utility>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail {
namespace {

constexpr std::size_t kMaxUnanswered = 4096;

}  // namespace

void Outbox::open(unsigned lanes) {
  auto const ours = context_.settings.self.identity.lanes;
  if (isOpen() || context_.settings.self.identity.paths.empty() || lanes == 0 || lanes > ours) {
    fail(ErrorCode::Protocol, "the peer asked for a data channel of {} lanes, which was not on offer", lanes);
  }
  lanes_ = lanes;
  context_.actions.openChannel(connection_, Channel::End::Sending, lanes);
}

void Outbox::add(Job job) {
  if (queue_.size() + running_ >= kMaxUnanswered) {
    fail(ErrorCode::Protocol, "the peer asked for more than {} chunks at once", kMaxUnanswered);
  }
  if (job.kind == Job::Kind::Audit) {
    job.lane = job.tag % context_.settings.self.identity.lanes;
    ++running_;
    context_.actions.start(std::move(job));
    return;
  }
  if (job.lane >= lanes_) fail(ErrorCode::Protocol, "the peer asked for a chunk on lane {} of {}", job.lane, lanes_);
  if (job.tag != nextTag_) fail(ErrorCode::Protocol, "the peer asked for chunk {} before {}", job.tag, nextTag_);
  ++nextTag_;
  queue_.push_back(std::move(job));
}

void Outbox::withdraw(wire::Attempt attempt) {
  for (auto& job : queue_) {
    if (job.attempt != attempt) continue;
    job.kind = Job::Kind::Decline;
    job.access.reset();
  }
}

bool Outbox::startNext() {
  if (queue_.empty() || !gpuSlots_) return false;
  auto& job = queue_.front();
  if (job.kind == Job::Kind::Send) {
    job.slot = context_.slotFor(slots_, Direction::Send, *gpuSlots_);
    if (!job.slot) return false;
    ++slots_;
  }
  ++running_;
  context_.actions.start(std::move(job));
  queue_.pop_front();
  return true;
}

void Outbox::onJobDone(Job const& job) {
  --running_;
  if (job.slot) --slots_;
  advanced_ = true;
}

Flow Outbox::beat() {
  if (isOpen() && !gpuSlots_) return Flow::SettingUp;
  return std::exchange(advanced_, false) || running_ == 0 ? Flow::Moving : Flow::Stalled;
}

}  // namespace kvferry::detail
