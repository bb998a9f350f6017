#include "machine/offer/send_queue.hpp"

#include <utility>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::transceiver {
namespace {

constexpr std::size_t kMaxUnanswered = 4096;

}  // namespace

void SendQueue::open(unsigned lanes) {
  auto const ours = context_.settings.self.identity.lanes;
  if (isOpen() || context_.settings.self.identity.paths.empty() || lanes == 0 || lanes > ours) {
    fail(ErrorCode::Protocol, "the peer asked for a data channel of {} lanes, which was not on offer", lanes);
  }
  lanes_ = lanes;
  context_.actions.openChannel(connection_, Channel::End::Sending, lanes);
}

void SendQueue::add(Job job) {
  if (queue_.size() + running_ >= kMaxUnanswered) {
    fail(ErrorCode::Protocol, "the peer asked for more than {} chunks at once", kMaxUnanswered);
  }
  if (job.stage() == JobStage::Checksum) {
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

void SendQueue::withdraw(wire::Attempt attempt) {
  for (auto& job : queue_) {
    if (job.attempt == attempt) job.access.reset();
  }
}

bool SendQueue::startNext() {
  if (queue_.empty() || !gpuSlots_) return false;
  auto& job = queue_.front();
  if (job.access) {
    job.slot = context_.slotFor(slots_, Direction::Send, *gpuSlots_);
    if (!job.slot) return false;
    ++slots_;
  }
  ++running_;
  context_.actions.start(std::move(job));
  queue_.pop_front();
  return true;
}

void SendQueue::onJobDone(Job const& job) {
  KVFERRY_CHECK(running_ != 0 && (!job.slot || slots_ != 0));
  --running_;
  if (job.slot) --slots_;
  advanced_ = true;
}

Flow SendQueue::beat() {
  if (isOpen() && !gpuSlots_) return Flow::SettingUp;
  return std::exchange(advanced_, false) || running_ == 0 ? Flow::Moving : Flow::Stalled;
}

}  // namespace kvferry::detail::transceiver
