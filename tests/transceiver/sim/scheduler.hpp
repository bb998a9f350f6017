#pragma once

#include <deque>

#include "transceiver/sim/referee.hpp"

namespace kvferry::sim {

/// The engines and their scheduler: offers, streams, fetches, renews, releases, cancels and retries.
class Scheduler {
 public:
  Scheduler(World& world, Deployment& deployment, Referee& referee)
      : world_(world), dice_(world.dice), deployment_(deployment), referee_(referee) {}

  /// Offers a new request and fetches it on a generation node, in either order. While the world is stormy, some of its
  /// transfers are set up to fail.
  Request& submit(std::vector<Host*> const& node, std::optional<Tokens> tokens = std::nullopt);

  /// Offers other bytes under the ids of earlier requests, as a restarted engine that counts from 0 does.
  void reuseIds(Process& process);

  /// Looks a new prompt up in the context node, whose ranks have cached some of it, and fetches a hit. While the world
  /// is stormy they also evict it, and otherwise the look-up must find all that they share. These are in lookups.cpp.
  void lookUp(std::vector<Host*> const& node);
  void findPrefix(Process& process, detail::wire::Find const& lookup);

  void cancelOne();

  /// Sometimes cancels the offer while it is being read, which random times would seldom do.
  void onAsked(Transfer& offer);

  void onOutcome(Transfer& transfer, Outcome const& outcome);

  /// Whether every call that was planned has been made.
  bool isIdle() const {
    return planned_ == 0 && std::ranges::none_of(prompts_, [](Prompt const& each) {
             return each.asker != nullptr && each.asker->isAlive();
           });
  }

 private:
  /// Each of its tokens is its own number.
  struct Prompt {
    std::uint64_t pattern = 0;
    Tokens crossTokens = 0;
    std::vector<Host*> holders;
    std::map<Host const*, Tokens> cached;
    std::map<std::pair<std::string, Tokens>, Request*> offered;  ///< By id and length.
    bool isCalm = false;
    Process* asker = nullptr;  ///< While its look-up lasts.
    bool askerStepsDown = false;
  };

  void onLookupEnded(Prompt& prompt, std::vector<Host*> const& node, detail::transceiver::LookupResult const& result);
  void watchLookup(Prompt const& prompt, TimePoint deadline);

  /// Makes a call in the host's process, if that takes calls by then.
  void plan(Host& host, Duration delay, std::function<void(Process&)> call);

  void offer(Request& request, Process& process);
  detail::transceiver::Mark compute(Transfer& offer, Range layers, Tokens tokens);
  void stream(Transfer& offer);

  /// What a growing offer needs for its leading tokens, and sometimes more.
  std::vector<std::vector<BlockId>> blocksToAdd(Transfer const& offer, Tokens tokens);

  void fetchOn(Request& request, std::vector<Host*> const& node);
  void fetch(Request& request, Process& process);
  void renew(Request& request, Process& process);
  void release(Request& request, Process& process);

  /// From the generation side or from the context side.
  void releaseHeld(Request& request);
  void cancel(Transfer& transfer, Duration delay);

  /// Opens after a while, or rarely never, just after `work` has run. The work is dropped once the transfer has ended.
  std::shared_ptr<detail::Gate> gateFor(Transfer& transfer, std::function<void()> work);

  bool mishap(std::uint32_t chances) { return world_.stormy && dice_.oneIn(chances); }
  Duration patience() const { return world_.stormy ? 250ms : 2s; }

  World& world_;
  Dice& dice_;
  Deployment& deployment_;
  Referee& referee_;
  std::deque<Request> requests_;
  std::deque<Prompt> prompts_;
  std::size_t planned_ = 0;
};

}  // namespace kvferry::sim
