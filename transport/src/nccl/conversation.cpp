#include "nccl/conversation.hpp"

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::nccl {
namespace {

constexpr std::size_t kMostWanted = 65536;

}  // namespace

Conversation::Conversation(Channel::End end, unsigned lanes, Channel::Events events, std::string version, Memory slots,
                           std::shared_ptr<Outbox> outbox)
    : ChannelSession("nccl", end, lanes, std::move(events)),
      version_(std::move(version)),
      slots_(slots),
      outbox_(std::move(outbox)) {}

void Conversation::start() {
  if (sending()) tell(greeting("hello").setText("nccl", version_));
}

void Conversation::handle(ChannelSignal const& signal) {
  auto const is = [&](char const* type, bool inTurn) {
    if (signal.type() == type && !inTurn) refuseOutOfTurn(signal);
    return signal.type() == type;
  };
  if (is("hello", !sending() && !uniqueId_) || is("welcome", sending() && !uniqueId_)) {
    onIntroduction(signal);
  } else if (is("warm", sending() && uniqueId_ && !peerWarm_)) {
    peerWarm_ = true;
    announceIfWarm();
  } else if (is("want", peerWarm_)) {
    onWant(signal.number("tag"));
  } else if (is("next", !sending() && warm_)) {
    onNext(signal.number("tag"), signal.number("bytes"));
  } else if (is("sent", !sending() && confirmations_ < ordered_.size() + issued_.size() + unconfirmed_.size())) {
    onSent();
  }
}

void Conversation::onIntroduction(ChannelSignal const& signal) {
  checkGreeting(signal);
  if (signal.text("nccl") != version_) {
    detail::fail(ErrorCode::Mismatch, "one end has NCCL {} and the other NCCL {}, and they must be equal", version_,
                 printable(signal.text("nccl"), 20));
  }
  uniqueId_ = sending() ? signal.blob("id") : "";
  changed_.notify_one();
}

std::optional<std::string> Conversation::awaitPeer() {
  auto held = lock();
  changed_.wait(held, [&] { return uniqueId_ || ended(); });
  return ended() ? std::nullopt : uniqueId_;
}

void Conversation::welcome(std::string const& uniqueId) {
  tell(greeting("welcome").setText("nccl", version_).setBlob("id", uniqueId));
}

void Conversation::warmedUp() {
  auto const held = lock();
  warm_ = true;
  if (!sending()) tell(ChannelSignal("warm"));
  announceIfWarm();
}

void Conversation::announceIfWarm() {
  if (warm_ && (peerWarm_ || !sending())) announce({.link = Link::Nccl, .gpuSlots = slots_.isCuda()});
}

void Conversation::post(Operation const& operation) {
  auto const held = lock();
  if (operation.bytes > 0 && operation.buffer.memory != slots_) {
    fail(makeError(ErrorCode::Internal, "NCCL was given a slot that is not on {}", slots_.toString()));
  } else if (!warm_ || unordered_.contains(operation.tag) || operation.bytes > operation.buffer.capacity) {
    fail(makeError(ErrorCode::Internal, "chunk {} came before ready, twice, or larger than its slot", operation.tag));
  }
  if (ended()) return outbox_->fail(operation, error());

  unordered_.emplace(operation.tag, operation);
  if (!sending()) return tell(ChannelSignal("want").setNumber("tag", operation.tag));
  if (wanted_.erase(operation.tag) > 0) order(operation.tag);
}

void Conversation::onWant(std::uint64_t tag) {
  if (unordered_.contains(tag)) return order(tag);
  if (wanted_.size() >= kMostWanted) detail::fail(ErrorCode::Protocol, "the peer wants over {} chunks", kMostWanted);
  wanted_.insert(tag);
}

void Conversation::onNext(std::uint64_t tag, Bytes bytes) {
  auto const found = unordered_.find(tag);
  if (found == unordered_.end()) detail::fail(ErrorCode::Protocol, "the peer sent chunk {}, which nobody wants", tag);
  if (bytes > found->second.buffer.capacity) {
    detail::fail(ErrorCode::Protocol, "the peer sent {} bytes for a slot of {}", bytes, found->second.buffer.capacity);
  }
  found->second.bytes = bytes;
  order(tag);
}

void Conversation::order(std::uint64_t tag) {
  Operation const operation = unordered_.extract(tag).mapped();
  if (operation.bytes == 0) {
    outbox_->succeed(operation);
  } else {
    ordered_.push_back(operation);
    changed_.notify_one();
  }
  if (sending()) tell(ChannelSignal("next").setNumber("tag", tag).setNumber("bytes", operation.bytes));
}

std::optional<Operation> Conversation::takeNext() {
  auto const held = lock();
  if (ordered_.empty()) return std::nullopt;
  issued_.push_back(ordered_.front());
  ordered_.pop_front();
  return issued_.back();
}

void Conversation::leftGpu() {
  auto const held = lock();
  Operation const operation = issued_.front();
  issued_.pop_front();
  if (ended()) return outbox_->fail(operation, error());
  if (sending()) {
    tell(ChannelSignal("sent"));
    outbox_->succeed(operation);
  } else {
    unconfirmed_.push_back(operation);
    completeConfirmed();
  }
}

void Conversation::onSent() {
  ++confirmations_;
  completeConfirmed();
}

void Conversation::completeConfirmed() {
  for (; confirmations_ > 0 && !unconfirmed_.empty(); --confirmations_, unconfirmed_.pop_front()) {
    outbox_->succeed(unconfirmed_.front());
  }
}

std::size_t Conversation::issued() const {
  auto const held = lock();
  return issued_.size();
}

void Conversation::pause(Duration atMost, bool forWork) {
  auto held = lock();
  changed_.wait_for(held, atMost, [&] { return ended() || (forWork && !ordered_.empty()); });
}

void Conversation::onEnded() {
  for (auto const& [tag, operation] : std::exchange(unordered_, {})) outbox_->fail(operation, error());
  for (auto const& operation : std::exchange(ordered_, {})) outbox_->fail(operation, error());
  for (auto const& operation : std::exchange(unconfirmed_, {})) outbox_->fail(operation, error());
  changed_.notify_one();
}

}  // namespace kvferry::detail::nccl
