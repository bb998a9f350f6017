#include "machine/offer/send_queue.hpp"

#include <algorithm>
#include <utility>

#include "kvferry/detail/fail.hpp"
#include "machine/turn_queue.hpp"

namespace kvferry::detail::transceiver {
namespace {

constexpr std::size_t kMaxUnanswered = 4096;

}  // namespace

void SendQueue::open(wire::Open const& open) {
  auto const ours = context_.settings.self.identity.lanes;
  if (isOpen() || context_.settings.self.identity.paths.empty() || open.lanes == 0 || open.lanes > ours) {
    fail(ErrorCode::Protocol, "the peer asked for a data channel of {} lanes, which was not on offer", open.lanes);
  }
  choice_ = choiceIn(context_.settings, open);
  lanes_ = open.lanes;
  context_.actions.openChannel(connection_, choice_.carrier, Channel::End::Sending, lanes_);
}

void SendQueue::onReady(std::optional<wire::Network> const& peer, Channel::Ready const& ready) {
  terms_ = termsOf(context_.settings, peer, choice_, ready);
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
  if (auto const limit = context_.settings.self.identity.chunkBytes; job.bytes > limit) {
    fail(ErrorCode::Protocol, "the peer asked for a chunk of {} bytes, where a slot has {}", job.bytes, limit);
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
  if (queue_.empty() || !terms_) return false;
  auto& job = queue_.front();
  job.encrypted = terms_->encrypted;
  if (auto const limit = context_.settings.self.identity.chunkBytes; job.wholeWireBytes() > limit) {
    job.abort(
        makeError(ErrorCode::Protocol, "a slot of {} bytes has no room to encode or encrypt {}", limit, job.bytes));
    job.access.reset();
  } else if (job.access || job.isProbe) {
    job.slot = context_.slotFor(slots_, Direction::Send, terms_->gpuSlots);
    if (!job.slot) return false;
    ++slots_;
  }
  job.isHeld = job.isHeld && job.tag >= firstHeld_;
  ++running_;
  if (job.isHeld && !job.slot) {
    onPacked(std::move(job));
  } else {
    if (job.isHeld) job.stages = job.stages.first(job.stages.size() - 1);
    context_.actions.start(std::move(job));
  }
  queue_.pop_front();
  return true;
}

void SendQueue::onGo(std::uint64_t tag) {
  if (tag >= nextTag_) fail(ErrorCode::Protocol, "the peer has a slot for chunk {}, which it has not asked for", tag);
  firstHeld_ = std::max(firstHeld_, tag + 1);
  sendPacked();
}

void SendQueue::onPacked(Job job) {
  auto const tag = job.tag;
  packed_.emplace(tag, std::move(job));
  sendPacked();
}

void SendQueue::sendPacked() {
  while (!packed_.empty() && packed_.begin()->first < firstHeld_) {
    auto job = std::move(packed_.extract(packed_.begin()).mapped());
    job.isHeld = false;
    job.stages = std::span(kSendingStages).last(1);
    context_.actions.start(std::move(job));
  }
}

void SendQueue::onClosed() {
  for (auto const& [tag, job] : std::exchange(packed_, {})) {
    if (job.slot) context_.actions.returnSlot(*job.slot);
  }
}

void SendQueue::onJobDone(Job const& job) {
  KVFERRY_CHECK(running_ != 0 && (!job.slot || slots_ != 0));
  --running_;
  if (job.slot) --slots_;
  advanced_ = true;
}

Bytes SendQueue::left() const {
  auto const urgent = std::ranges::find_if(queue_, [](Job const& job) { return job.left < TurnQueue::kPrefetch; });
  return (urgent != queue_.end() ? *urgent : queue_.front()).left;
}

bool SendQueue::isStarved() const {
  return terms_ && slots_ == 0 && context_.actions.freeSlots(Direction::Send, terms_->gpuSlots) == 0;
}

Flow SendQueue::beat() {
  if (isOpen() && !terms_) return Flow::SettingUp;
  return std::exchange(advanced_, false) || running_ == 0 ? Flow::Moving : Flow::Stalled;
}

}  // namespace kvferry::detail::transceiver
