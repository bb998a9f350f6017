#pragma once

#include <map>
#include <memory>
#include <string>

#include <functional>
#include "machine/draining_transfers.hpp"
#include "machine/offer/id_resolver.hpp"

namespace kvferry::detail::transceiver {

struct OfferRequest {
  std::shared_ptr<BlockAccess> access;
  Duration lease{};
  Mark first;
  bool held = false;
  bool isPrefix = false;  ///< A look-up made it.
};

/// Runs this node's offers: their leases, and what their readers are told.
class Offers {
 public:
  /// The read is over, and has been told so. It must be destroyed without a call to withdraw().
  using OnRefused = std::function<void(Read&)>;

  Offers(MachineContext& context, DrainingTransfers& draining, OnRefused onRefused)
      : context_(context), draining_(draining), onRefused_(std::move(onRefused)) {}

  // The caller's requests. Those for an offer that has ended do nothing.
  void add(OfferRequest request);
  void mark(BlockAccess const& access, Mark mark);
  void release(BlockAccess const& access);
  void end(BlockAccess const& access, Error const& error);
  void endAll(Error const& error);
  void drain();

  // The receivers'.
  void join(Read& read);
  void withdraw(Read& read, wire::Finish const& finish);
  void note(std::string const& id, std::shared_ptr<Reader const> const& reader, ReaderEvent event);
  void renew(std::string const& id);

  /// Ends the offer that a look-up made, as soon as nobody is fetching it.
  void dropPrefix(std::string const& id);
  std::size_t prefixes() const { return prefixes_.size(); }

  /// Whether an offer with this id can still be made.
  bool isFree(std::string const& id) { return resolver_.find(id) == nullptr && !resolver_.whyNever(id); }

  /// Returns how many offers still wait for a gate.
  std::size_t pollGates();

  /// Sends the next table segment to each read for which there is one, and returns whether there may be more.
  bool sendSegments();

  /// Ends the offers whose leases have run out, and returns when the next one will.
  TimePoint expire();

  void describe(Status& status) const;

 private:
  Offer* find(BlockAccess const& access);
  void attach(Offer& offer, Read& read);
  bool sendNext(Offer& offer, Read& read);
  void refuse(Read& read, Error const& error);
  void renew(Offer& offer);
  void applyMarks(Offer& offer);
  void post(Offer& offer) const;
  bool endIfReleased(Offer& offer);
  void end(Offer& offer, std::optional<Error> const& error);

  MachineContext& context_;
  DrainingTransfers& draining_;
  OnRefused const onRefused_;
  IdResolver resolver_;

  // Each offer is in expiries_, and may be in the others. end() takes it out of all.
  std::multimap<TimePoint, Offer*> expiries_;
  std::map<std::string, Offer*> gated_;
  std::map<std::string, Offer*> withSegments_;
  std::map<std::string, Offer*> prefixes_;
};

}  // namespace kvferry::detail::transceiver
