// The part of Scheduler that looks prefixes up, and plays the caches that hold and evict them.

#include <ranges>

#include "transceiver/sim/scheduler.hpp"

namespace kvferry::sim {

void Scheduler::lookUp(std::vector<Host*> const& node) {
  auto const number = static_cast<std::int32_t>(prompts_.size());
  auto& prompt = prompts_.emplace_back(Prompt{.pattern = dice_.next(),
                                              .crossTokens = dice_.between(1, 4),
                                              .holders = Deployment::place(deployment_.context, dice_),
                                              .isCalm = !world_.stormy});
  auto const tokens = dice_.between(1, Pool::kMaxTokens);
  std::vector<Descriptor> ranks;
  for (auto const* host : prompt.holders) {
    ranks.push_back(host->process->descriptor());
    auto& cached = prompt.cached[host] = dice_.oneIn(2) ? tokens : dice_.between(0, tokens);
    while (mishap(2)) {
      world_.after(dice_.upTo(2ms), [this, &cached] { cached -= dice_.between(0, std::min<Tokens>(cached, 3)); });
    }
  }
  auto const timeout = mishap(6) ? 1us + dice_.upTo(2ms) : patience();
  plan(*dice_.of(node), {}, [=, this, &prompt, &node](Process& process) {
    if (process.draining) return;
    prompt.asker = &process;
    prompt.askerStepsDown = process.host().rdmaFails;
    watchLookup(prompt, world_.now() + timeout);
    process.machine().lookup(
        {.question = {fmt::format("{}{}", detail::wire::kPrefixIdStart, number), {}, std::vector(tokens, number)},
         .ranks = ranks,
         .deadline = world_.now() + timeout,
         .onEnd = [this, &prompt, &node](auto const& result) { onLookupEnded(prompt, node, result); }});
  });
}

void Scheduler::watchLookup(Prompt const& prompt, TimePoint deadline) {
  prompt.asker->after(deadline + 1ms - world_.now(), [this, &prompt, deadline] {
    if (prompt.asker == nullptr) return;
    require(prompt.asker->resumed() > deadline, "a look-up has outlived its deadline");
    watchLookup(prompt, prompt.asker->resumed());
  });
}

/// An offer's blocks are overwritten and reused as soon as it ends, which is when its prefix can be evicted.
void Scheduler::findPrefix(Process& process, detail::wire::Find const& lookup) {
  process.after(dice_.upTo(dice_.oneIn(4) ? 2ms : 100us), [this, &process, lookup] {
    auto& prompt = prompts_.at(lookup.tokens.front());
    auto const tokens = std::min<Tokens>(lookup.tokens.size(), prompt.cached.at(&process.host()));
    if (tokens == 0) return process.machine().onPrefixFound(lookup.id, std::nullopt);

    auto*& request = prompt.offered[{lookup.id, tokens}];
    if (request == nullptr) {
      request = &requests_.emplace_back(
          Request{.ticket = {lookup.id, tokens}, .crossTokens = prompt.crossTokens, .pattern = prompt.pattern});
    }
    request->offerers.push_back(&process.host());
    ++request->offersMade;
    request->mayLoseDrop |= prompt.askerStepsDown || process.host().rdmaFails;
    bool const isEvictedSoon = mishap(4);
    request->spoiled |= isEvictedSoon || process.draining;
    auto const lease = isEvictedSoon ? 1us + dice_.upTo(4ms) : patience();
    auto& offer = referee_.begin(*request, process, TransferKind::Offer, lease);
    process.machine().onPrefixFound(lookup.id,
                                    {{offer.access, lease, compute(offer, {0, deployment_.spec.layers}, tokens)}});
  });
}

void Scheduler::onLookupEnded(Prompt& prompt, std::vector<Host*> const& node,
                              detail::transceiver::LookupResult const& result) {
  auto const& ticket = result.ticket;
  auto const* const asker = std::exchange(prompt.asker, nullptr);
  require(asker != nullptr, "a look-up has ended twice");
  auto const shared = std::ranges::min(prompt.cached | std::views::values);
  require(!prompt.isCalm || ticket.tokens == shared, "a look-up found {} tokens of {}. {}", ticket.tokens, shared,
          result.reason);
  if (ticket.tokens == 0) {
    world_.note(result.reason.ends_with("in time") ? "look-up timed out" : "look-up missed", result.reason);
    return;
  }
  world_.note(fmt::format("look-up hit in round {}", ticket.id.back()), ticket.id);
  auto const offered = prompt.offered.find({ticket.id, ticket.tokens});
  require(offered != prompt.offered.end() && offered->second->offersMade == prompt.holders.size(),
          "the ranks have not all offered {} tokens as {}", ticket.tokens, ticket.id);
  auto& request = *offered->second;
  request.ticket = ticket;
  request.mayLoseDrop = false;
  request.asker = &asker->host();
  request.prefetched = dice_.oneIn(2);
  if (mishap(8)) {
    world_.note("look-up abandoned");
    request.neglected = true;
  } else {
    fetchOn(request, node);
  }
}

}  // namespace kvferry::sim
