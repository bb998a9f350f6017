#pragma once

// How the two ends of an NCCL channel start, with the signals in quotes:
//
//   End        State    Event                          Action                                   Next
//   sending    new      start()                        sends "hello", with NCCL's version       greeted
//   receiving  new      "hello"                        sends "welcome", with the unique id      joining
//   sending    greeted  "welcome"                                                               joining
//   receiving  joining  the warm-up transfer ends      sends "warm", reports ready              ready
//   sending    joining  the warm-up ends, and "warm"   reports ready                            ready
//
// Then each operation passes through these queues:
//
//   End        Queue        Event                    Action                                Next
//   receiving               post()                   sends "want", with the tag            unordered
//   sending                 post()                                                         unordered
//   sending    unordered    "want", now or earlier   sends "next", with the tag and size   ordered, or done if empty
//   receiving  unordered    "next"                                                         ordered, or done if empty
//   both       ordered      takeNext()               the issuer gives it to NCCL           issued
//   sending    issued       onKernelEnded()          sends "sent"                          done
//   receiving  issued       onKernelEnded()                                                unconfirmed
//   receiving  unconfirmed  "sent", now or earlier                                         done
//
// "sent" is needed because an aborted send can look like a finished one to the receiver's kernel. A signal out of turn
// ends the channel. That fails every operation at once, except that an issued one waits for its kernel to end.

#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>

#include "channel/session.hpp"
#include "nccl/completion_queues.hpp"

namespace kvferry::detail::transport::nccl {

/// Turns a channel's tagged operations into the one order that NCCL needs at both ends. It makes no NCCL call.
class NcclSession final : public ChannelSession {
 public:
  NcclSession(Channel::End end, unsigned lanes, Channel::Events events, std::string version, Memory slots,
              std::shared_ptr<CompletionQueues> completions);

  void start();
  void post(Operation const& operation);

  // The rest is for the channel's issuing thread.

  /// Waits for the peer's first signal. It gives the unique id at the sending end, and nothing if the channel ended.
  std::optional<std::string> awaitPeer();
  void welcome(std::string const& uniqueId);
  void warmedUp();

  /// The next operation to give to NCCL. It then counts as issued, until onKernelEnded() is called for it.
  std::optional<Operation> takeNext();

  /// For the oldest issued operation. If the channel has not ended, its kernel ran to the end.
  void onKernelEnded();
  std::size_t issued() const;

  /// Returns early if the channel ends, or if `forWork` and there is an operation to take.
  void pause(Duration atMost, bool forWork);

 private:
  void handle(ChannelSignal const& signal) override KVFERRY_REQUIRES(mutex_);
  void onEnded() override KVFERRY_REQUIRES(mutex_);

  bool sending() const { return end() == Channel::End::Sending; }
  void onIntroduction(ChannelSignal const& signal) KVFERRY_REQUIRES(mutex_);
  void onWant(std::uint64_t tag) KVFERRY_REQUIRES(mutex_);
  void onNext(std::uint64_t tag, Bytes bytes) KVFERRY_REQUIRES(mutex_);
  void onSent() KVFERRY_REQUIRES(mutex_);
  void order(std::uint64_t tag) KVFERRY_REQUIRES(mutex_);
  void completeConfirmed() KVFERRY_REQUIRES(mutex_);
  void reportReadyIfWarm() KVFERRY_REQUIRES(mutex_);

  std::string const version_;
  Memory const slots_;
  std::shared_ptr<CompletionQueues> const completions_;
  std::condition_variable_any changed_;
  std::optional<std::string> uniqueId_ KVFERRY_GUARDED_BY(mutex_);
  bool warm_ KVFERRY_GUARDED_BY(mutex_) = false;
  bool peerWarm_ KVFERRY_GUARDED_BY(mutex_) = false;

  std::map<std::uint64_t, Operation> unordered_ KVFERRY_GUARDED_BY(mutex_);
  std::deque<Operation> ordered_ KVFERRY_GUARDED_BY(mutex_);
  std::deque<Operation> issued_ KVFERRY_GUARDED_BY(mutex_);
  std::deque<Operation> unconfirmed_ KVFERRY_GUARDED_BY(mutex_);

  std::set<std::uint64_t> wanted_ KVFERRY_GUARDED_BY(mutex_);  ///< Tags whose sends have not been posted yet.

  /// "sent" signals that came before their kernels had ended.
  std::size_t confirmations_ KVFERRY_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvferry::detail::transport::nccl
