#include "nccl/session.hpp"

#include "kvferry/detail/check.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::transport::nccl {
namespace {

constexpr std::size_t kMostWanted = 65536;

}  // namespace

NcclSession::NcclSession(Channel::End end, unsigned lanes, Channel::Events events, std::string version, Memory slots,
                         std::shared_ptr<CompletionQueues> completions)
    : ChannelSession("nccl", end, lanes, std::move(events)),
      version_(std::move(version)),
      slots_(slots),
      completions_(std::move(completions)) {}

void NcclSession::start() {
  if (sending()) sendSignal(greeting("hello").setText("nccl", version_));
}

void NcclSession::handle(ChannelSignal const& signal) {
  auto const is = [&](char const* type, bool inTurn) {
    if (signal.type() == type && !inTurn) refuseOutOfTurn(signal);
    return signal.type() == type;
  };
  if (is("hello", !sending() && !uniqueId_) || is("welcome", sending() && !uniqueId_)) {
    onIntroduction(signal);
  } else if (is("warm", sending() && uniqueId_ && !peerWarm_)) {
    peerWarm_ = true;
    reportReadyIfWarm();
  } else if (is("want", peerWarm_)) {
    onWant(signal.number("tag"));
  } else if (is("next", !sending() && warm_)) {
    onNext(signal.number("tag"), signal.number("bytes"));
  } else if (is("sent", !sending() && confirmations_ < ordered_.size() + issued_.size() + unconfirmed_.size())) {
    onSent();
  }
}

void NcclSession::onIntroduction(ChannelSignal const& signal) {
  checkGreeting(signal);
  if (signal.text("nccl") != version_) {
    detail::fail(ErrorCode::Mismatch, "one end has NCCL {} and the other NCCL {}, and they must be equal", version_,
                 printable(signal.text("nccl"), 20));
  }
  uniqueId_ = sending() ? signal.blob("id") : "";
  changed_.notify_one();
}

std::optional<std::string> NcclSession::awaitPeer() {
  SessionLock lock(mutex_);
  while (!uniqueId_ && !ended()) changed_.wait(lock);
  return ended() ? std::nullopt : uniqueId_;
}

void NcclSession::welcome(std::string const& uniqueId) {
  sendSignal(greeting("welcome").setText("nccl", version_).setBlob("id", uniqueId));
}

void NcclSession::warmedUp() {
  SessionLock const lock(mutex_);
  KVFERRY_CHECK(uniqueId_ && !warm_);
  warm_ = true;
  if (!sending()) sendSignal(ChannelSignal("warm"));
  reportReadyIfWarm();
}

void NcclSession::reportReadyIfWarm() {
  if (warm_ && (peerWarm_ || !sending())) reportReady({.link = Link::Nccl, .gpuSlots = slots_.isCuda()});
}

void NcclSession::post(Operation const& operation) {
  SessionLock const lock(mutex_);
  if (operation.bytes > 0 && operation.buffer.memory != slots_) {
    fail(makeError(ErrorCode::Internal, "NCCL was given a slot that is not on {}", slots_.toString()));
  } else if (!warm_ || unordered_.contains(operation.tag) || operation.bytes > operation.buffer.capacity) {
    fail(makeError(ErrorCode::Internal, "chunk {} came before ready, twice, or larger than its slot", operation.tag));
  }
  if (ended()) return completions_->fail(operation, error());

  unordered_.emplace(operation.tag, operation);
  if (!sending()) return sendSignal(ChannelSignal("want").setNumber("tag", operation.tag));
  if (wanted_.erase(operation.tag) > 0) order(operation.tag);
}

void NcclSession::onWant(std::uint64_t tag) {
  if (unordered_.contains(tag)) return order(tag);
  if (wanted_.size() >= kMostWanted) detail::fail(ErrorCode::Protocol, "the peer wants over {} chunks", kMostWanted);
  wanted_.insert(tag);
}

void NcclSession::onNext(std::uint64_t tag, Bytes bytes) {
  auto const found = unordered_.find(tag);
  if (found == unordered_.end()) detail::fail(ErrorCode::Protocol, "the peer sent chunk {}, which nobody wants", tag);
  if (bytes > found->second.buffer.capacity) {
    detail::fail(ErrorCode::Protocol, "the peer sent {} bytes for a slot of {}", bytes, found->second.buffer.capacity);
  }
  found->second.bytes = bytes;
  order(tag);
}

void NcclSession::order(std::uint64_t tag) {
  KVFERRY_CHECK(unordered_.contains(tag));
  Operation const operation = unordered_.extract(tag).mapped();
  if (operation.bytes == 0) {
    completions_->succeed(operation);
  } else {
    ordered_.push_back(operation);
    changed_.notify_one();
  }
  if (sending()) sendSignal(ChannelSignal("next").setNumber("tag", tag).setNumber("bytes", operation.bytes));
}

std::optional<Operation> NcclSession::takeNext() {
  SessionLock const lock(mutex_);
  if (ordered_.empty()) return std::nullopt;
  issued_.push_back(ordered_.front());
  ordered_.pop_front();
  return issued_.back();
}

void NcclSession::onKernelEnded() {
  SessionLock const lock(mutex_);
  KVFERRY_CHECK(!issued_.empty());
  Operation const operation = issued_.front();
  issued_.pop_front();
  if (ended()) return completions_->fail(operation, error());
  if (sending()) {
    sendSignal(ChannelSignal("sent"));
    completions_->succeed(operation);
  } else {
    unconfirmed_.push_back(operation);
    completeConfirmed();
  }
}

void NcclSession::onSent() {
  ++confirmations_;
  completeConfirmed();
}

void NcclSession::completeConfirmed() {
  for (; confirmations_ > 0 && !unconfirmed_.empty(); --confirmations_, unconfirmed_.pop_front()) {
    completions_->succeed(unconfirmed_.front());
  }
}

std::size_t NcclSession::issued() const {
  SessionLock const lock(mutex_);
  return issued_.size();
}

void NcclSession::pause(Duration atMost, bool forWork) {
  SessionLock lock(mutex_);
  changed_.wait_for(lock, atMost, [&]() KVFERRY_REQUIRES(mutex_) { return ended() || (forWork && !ordered_.empty()); });
}

void NcclSession::onEnded() {
  for (auto const& [tag, operation] : std::exchange(unordered_, {})) completions_->fail(operation, error());
  for (auto const& operation : std::exchange(ordered_, {})) completions_->fail(operation, error());
  for (auto const& operation : std::exchange(unconfirmed_, {})) completions_->fail(operation, error());
  changed_.notify_one();
}

}  // namespace kvferry::detail::transport::nccl
