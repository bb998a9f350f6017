#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>

#include "channel/session.hpp"
#include "nccl/outbox.hpp"

namespace kvferry::detail::nccl {

/// Turns a channel's tagged operations into the one order that NCCL needs at both ends. It makes no NCCL call.
///
///     sending end                    receiving end
///     "hello"    NCCL's version    ▶
///                                  ◀ "welcome"  NCCL's version, unique id
///                                  ◀ "warm"     once a first transfer has arrived
///   and for each chunk:
///                                  ◀ "want"     tag, when the receive is posted
///     "next"     tag, size         ▶            fixes the order; a size of 0 ends the matter
///     "sent"                       ▶            the oldest chunk left whole
///
/// The last is needed because an aborted send can look like a finished one to the receiver's kernel.
class Conversation final : public ChannelSession {
 public:
  Conversation(Channel::End end, unsigned lanes, Channel::Events events, std::string version, Memory slots,
               std::shared_ptr<Outbox> outbox);

  void start();
  void post(Operation const& operation);

  // The rest is for the channel's issuing thread.

  /// Waits for the peer's first signal. It gives the unique id at the sending end, and nothing if the channel ended.
  std::optional<std::string> awaitPeer();
  void welcome(std::string const& uniqueId);
  void warmedUp();

  /// The next operation to give to NCCL. It then counts as issued, until leftGpu() is called for it.
  std::optional<Operation> takeNext();

  /// For the oldest issued operation. If the channel has not ended, its kernel ran to the end.
  void leftGpu();
  std::size_t issued() const;

  /// Returns early if the channel ends, or if `forWork` and there is an operation to take.
  void pause(Duration atMost, bool forWork);

 private:
  void handle(ChannelSignal const& signal) override;
  void onEnded() override;

  bool sending() const { return end() == Channel::End::Sending; }
  void onIntroduction(ChannelSignal const& signal);
  void onWant(std::uint64_t tag);
  void onNext(std::uint64_t tag, Bytes bytes);
  void onSent();
  void order(std::uint64_t tag);
  void completeConfirmed();
  void announceIfWarm();

  std::string const version_;
  Memory const slots_;
  std::shared_ptr<Outbox> const outbox_;
  std::condition_variable_any changed_;
  std::optional<std::string> uniqueId_;
  bool warm_ = false;
  bool peerWarm_ = false;

  // An operation passes through these in turn.
  std::map<std::uint64_t, Operation> unordered_;
  std::deque<Operation> ordered_;
  std::deque<Operation> issued_;
  std::deque<Operation> unconfirmed_;

  std::set<std::uint64_t> wanted_;  ///< Tags whose sends have not been posted yet.
  std::size_t confirmations_ = 0;   ///< Those that came before their chunks had left the GPU.
};

}  // namespace kvferry::detail::nccl
