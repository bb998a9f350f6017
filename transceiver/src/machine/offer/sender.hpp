#pragma once

#include <map>
#include <memory>

#include "machine/offer/offers.hpp"
#include "machine/offer/prefix_resolver.hpp"
#include "machine/offer/send_queue.hpp"
#include "machine/turn_queue.hpp"

namespace kvferry::detail::transceiver {

/// The context side: serves the receivers that have dialled this node. It checks everything that they ask for against
/// the offer.
class Sender {
 public:
  Sender(MachineContext& context, DrainingTransfers& draining)
      : context_(context), offers_(context, draining, [this](Read& read) { onRefused(read); }) {}

  Offers& offers() { return offers_; }
  PrefixResolver& prefixes() { return prefixes_; }

  void onAccepted(ConnectionId connection);

  /// Throws the error that the connection must be closed with.
  void onMessage(ConnectionId connection, wire::Message& message);

  void onChannelReady(ConnectionId connection, Channel::Ready const& ready);

  /// Takes a held job that has come back packed. Returns false if its connection has gone, and so it is done.
  bool holdBack(Job const& job);

  void onJobDone(Job const& job);
  void onClosed(ConnectionId connection);

  /// Starts what there are slots for. Returns whether any chunk is left waiting.
  bool pump();

  /// Whether a receiver that holds no slot waits for one, and there is none.
  bool isStarved() const;
  bool holdsSlots(ConnectionId connection) const { return sessions_.at(connection).queue.holdsSlots(); }

  /// The advertised address of a receiver that has greeted.
  std::optional<std::string> addressOf(ConnectionId connection) const;

  Flow beat(ConnectionId connection);
  void describe(Status& status) const;

 private:
  /// A connection that a receiver has dialled.
  struct Inbound {
    ConnectionId connection;
    SendQueue queue;
    std::shared_ptr<Reader const> reader;  ///< Set by the greeting.
    std::optional<wire::Network> network;
    Route route;
    std::map<wire::Attempt, Read> reads;
  };

  void handle(Inbound& session, wire::Hello& hello);
  void handle(Inbound& session, wire::Open& open);
  void handle(Inbound& session, wire::Signal& signal);
  void handle(Inbound& session, wire::Probe& probe);
  void handle(Inbound& session, wire::Fetch& fetch);
  void handle(Inbound& session, wire::Credit& credit);
  static void handle(Inbound& session, wire::Go& go);
  void handle(Inbound& session, wire::ChecksumRequest& request);
  void handle(Inbound& session, wire::Check& check);
  void handle(Inbound& session, wire::Finish& finish);
  void handle(Inbound& session, wire::Release& release);
  void handle(Inbound& session, wire::Renew& renew);
  void handle(Inbound& session, wire::Find& lookup);
  void handle(Inbound& session, wire::Drop& drop);
  void onRefused(Read& read);

  /// The offer that an attempt is reading, or null if the attempt has ended.
  static Offer* offerOf(Inbound& session, wire::Attempt attempt);
  std::optional<Error> whyNotServed(Inbound const& session, wire::Fetch const& fetch) const;
  bool isMeant(std::uint64_t incarnation) const;
  Bytes checkedBytes(Offer const& offer, std::vector<Box> const& boxes) const;
  Bytes checkedLimit(wire::Credit const& credit) const;
  void enqueue(Inbound& session, Job job);
  void forget(Inbound& session, wire::Attempt attempt);

  MachineContext& context_;
  Offers offers_;
  PrefixResolver prefixes_{context_, offers_};
  std::map<ConnectionId, Inbound> sessions_;
  TurnQueue backlog_;  ///< The sessions with queued chunks.
  std::size_t reads_ = 0;
};

}  // namespace kvferry::detail::transceiver
