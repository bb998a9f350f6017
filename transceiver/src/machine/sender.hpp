#pragma once

#include <map>
#include <memory>

#include "machine/offers.hpp"
#include "machine/outbox.hpp"

namespace kvferry::detail {

/// The context side: serves the receivers that have dialled this node. It believes nothing that they say.
class Sender : private Offers::Listener {
 public:
  Sender(Context& context, Endings& endings) : context_(context), offers_(context, endings, *this) {}

  Offers& offers() { return offers_; }

  void onAccepted(ConnectionId connection);

  /// Throws the error that the connection must be closed with.
  void onMessage(ConnectionId connection, wire::Message& message);

  void onChannelReady(ConnectionId connection, Channel::Ready const& ready);
  void onJobDone(Job const& job);
  void onClosed(ConnectionId connection);

  /// Starts what there are slots for, a chunk for each receiver in turn. Returns whether any is left waiting.
  bool pump();

  /// The advertised address of a receiver that has greeted.
  std::optional<std::string> addressOf(ConnectionId connection) const;

  Flow beat(ConnectionId connection);
  void describe(Status& status) const;

 private:
  struct Session {
    ConnectionId connection;
    Outbox outbox;
    std::shared_ptr<Reader const> reader;  ///< Set by the greeting.
    Route route;
    std::map<wire::Attempt, Read> reads;
  };

  void handle(Session& session, wire::Hello& hello);
  void handle(Session& session, wire::Open& open);
  void handle(Session& session, wire::Signal& signal);
  void handle(Session& session, wire::Fetch& fetch);
  void handle(Session& session, wire::Credit& credit);
  void handle(Session& session, wire::Audit& audit);
  void handle(Session& session, wire::Check& check);
  void handle(Session& session, wire::Finish& finish);
  void handle(Session& session, wire::Release& release);
  void handle(Session& session, wire::Renew& renew);
  void onRefused(Read& read) override;

  /// The offer that an attempt is reading, or null if the attempt has ended.
  static Offer* offerOf(Session& session, wire::Attempt attempt);
  std::optional<Error> whyNotServed(Session const& session, wire::Fetch const& fetch) const;
  bool isMeant(std::uint64_t incarnation) const;
  Bytes checkedBytes(Offer const& offer, std::vector<Box> const& boxes) const;
  void forget(Session& session, wire::Attempt attempt);

  Context& context_;
  Offers offers_;
  std::map<ConnectionId, Session> sessions_;
  std::deque<ConnectionId> backlog_;  ///< The sessions with queued chunks.
  std::size_t reads_ = 0;
};

}  // namespace kvferry::detail
