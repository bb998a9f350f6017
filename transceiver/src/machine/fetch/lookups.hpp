#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "machine/fetch/remotes.hpp"

namespace kvferry::detail::transceiver {

struct LookupResult {
  Ticket ticket;                          ///< Of 0 tokens for a miss.
  std::string reason;                     ///< For a miss.
  std::map<Rank, double> bytesPerSecond;  ///< From those of its ranks whose rate is known.
};

struct LookupRequest {
  wire::Find question;  ///< Each round adds to its id, and each rank's has its own `sender`.
  std::vector<Descriptor> ranks;
  Tokens minTokens = 0;
  TimePoint deadline;
  std::function<void(LookupResult)> onEnd;
};

/// Asks the ranks of a node for a prefix until they agree on its length. Each offers what it has. If the lengths
/// differ, those offers are dropped, and the next round asks for the shortest. Whatever goes wrong is a miss.
class Lookups {
 public:
  Lookups(MachineContext& context, Remotes& remotes) : context_(context), remotes_(remotes) {}

  void add(LookupRequest request);
  void onGreeted(Remote& remote);

  /// Throws Protocol.
  void onFound(Remote& remote, wire::Found const& found);

  /// Call it once the remote has no peer.
  void onClosed(Remote& remote, Error const& error);
  void endAll(Error const& error);

  /// Ends those whose deadlines have passed, and returns the next deadline.
  TimePoint expire();

  LookupCounters const& counters() const { return counters_; }

 private:
  struct Asked {
    Descriptor rank;
    Remote* remote = nullptr;
    bool sent = false;
    std::optional<Tokens> answer;
  };

  struct Round {
    LookupRequest request;
    unsigned number = 0;
    std::vector<Asked> ranks;
    std::multimap<TimePoint, std::string>::iterator deadline;
  };

  // Each may end the round.
  void begin(LookupRequest request, unsigned number);
  void ask(std::string const& id);
  void conclude(std::string const& id);
  void miss(std::string const& id, std::string reason);

  /// Takes the round out of everything that points to it.
  Round take(std::string const& id, bool dropsOffers);
  void end(LookupRequest const& request, LookupResult result);

  MachineContext& context_;
  Remotes& remotes_;
  std::map<std::string, Round> rounds_;  ///< By the id of their offers.
  std::multimap<TimePoint, std::string> deadlines_;
  LookupCounters counters_;
};

}  // namespace kvferry::detail::transceiver
