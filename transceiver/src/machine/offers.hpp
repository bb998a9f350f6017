#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "machine/endings.hpp"
#include "machine/memo.hpp"
#include "machine/readership.hpp"

namespace kvferry::detail {

/// Data that becomes ready when its gate opens.
struct Mark {
  Range layers;
  Tokens tokens = 0;
  std::shared_ptr<Gate> gate;
};

struct OfferRequest {
  std::shared_ptr<BlockAccess> access;
  Duration lease{};
  std::string payload;
  Mark first;
};

struct Offer;

/// One receiver's attempt at one offer, which need not exist yet.
struct Read {
  ConnectionId connection = 0;
  std::shared_ptr<Reader const> reader;
  wire::Fetch request;
  Offer* offer = nullptr;  ///< Set once granted.
  Tokens tabled = 0;       ///< The tokens whose block tables it has been sent, or needs none for.
};

struct Offer {
  std::shared_ptr<BlockAccess> access;
  Duration lease{};
  std::multimap<TimePoint, Offer*>::iterator expiry;
  std::string payload;
  bool streams = false;
  std::vector<Tokens> ready;  ///< For each model layer.
  std::deque<Mark> marks;
  std::vector<Read*> reads;
  Readership readership;
  Outcome outcome;
  std::optional<TimePoint> started;

  bool isAllReady() const;
};

/// This node's offers and their leases, and the meeting of offers with reads, in either order.
class Offers {
 public:
  class Listener {
   public:
    /// The read is over, and has been told so. It must be destroyed without a call to withdraw().
    virtual void onRefused(Read& read) = 0;

   protected:
    ~Listener() = default;
  };

  Offers(Context& context, Endings& endings, Listener& listener);

  void add(OfferRequest request);
  void mark(BlockAccess const& access, Mark mark, std::optional<std::string> payload);
  void end(BlockAccess const& access, Error const& error);
  void endAll(Error const& error);

  /// From now on a read of an unknown id is refused, since no offer will come for it.
  void drain();

  /// Grants the read, refuses it, or keeps it until its offer comes.
  void join(Read& read);
  void withdraw(Read& read, bool succeeded, Bytes bytes);

  void release(std::string const& id, std::shared_ptr<Reader const> const& reader);
  void renew(std::string const& id);

  /// Returns how many offers still wait for a gate.
  std::size_t pollGates();

  /// Sends the next stretch to each read that lacks some, and returns whether any still does.
  bool sendStretches();

  /// Ends the offers whose leases have run out, and returns when the next one will.
  TimePoint expire();

  void describe(Status& status) const;

 private:
  Offer* find(BlockAccess const& access);
  void grant(Offer& offer, Read& read);
  void refuse(Read& read, Error const& error);
  std::vector<Read*> takeWaiting(std::string const& id);
  void renew(Offer& offer);
  void applyMarks(Offer& offer);
  void endIfRead(Offer& offer);
  void end(Offer& offer, std::optional<Error> const& error);

  Context& context_;
  Endings& endings_;
  Listener& listener_;
  Range stage_;
  bool draining_ = false;

  std::unordered_map<std::string, Offer> offers_;
  std::multimap<TimePoint, Offer*> expiries_;
  std::map<std::string, Offer*> gated_;
  std::map<std::string, Offer*> stretching_;
  std::multimap<std::string, Read*> waiting_;
  Memo<ErrorCode> ended_;
  Memo<std::vector<std::shared_ptr<Reader const>>> earlyReleases_;
};

}  // namespace kvferry::detail
