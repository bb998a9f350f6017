#pragma once

#include <array>
#include <deque>
#include <map>
#include <set>
#include <string_view>
#include <vector>

#include "machine/actions.hpp"
#include "transceiver/sim/deployment.hpp"

namespace kvferry::sim {

using detail::ConnectionId;
using detail::transceiver::Carrier;
using detail::transceiver::Job;

/// Why the pool of a process that was killed after it had greeted cannot be mapped.
inline constexpr std::string_view kExporterHasDied = "there is no such process";

/// A control connection and its data channel. Both ends know it by the same id.
struct Connection {
  enum End : std::size_t { Receiver, Sender };

  struct Side {
    Process* process = nullptr;  ///< Null at the sender's end until it has accepted.
    bool open = false;
    TimePoint lastArrival;
    std::map<std::uint64_t, Job*> waiting;  ///< On the data channel, by tag.
  };

  End endOf(Process const& process) const { return sides[Receiver].process == &process ? Receiver : Sender; }

  ConnectionId id = 0;
  Host* from = nullptr;
  Host* to = nullptr;
  std::array<Side, 2> sides;

  Link link = Link::None;  ///< Of its data channel.
  std::unique_ptr<detail::ChunkCipher> cipher;

  bool severed = false;  ///< Nothing more gets through.
  TimePoint stalledUntil;
  TimePoint dataStalledUntil;
  std::set<std::uint64_t> arrived;  ///< Tags whose sends wait for their receives.
  std::vector<std::byte> lastChunk;
  std::weak_ptr<detail::transceiver::Mapping const> mapping;
};

/// Frames arrive in order and chunks in any order, after random delays and their time on the sender's link.
/// A send holds its slot until it is received.
class Network {
 public:
  Network(World& world, Deployment& deployment) : world_(world), deployment_(deployment) {}

  ConnectionId dial(Process& from, std::string const& address);
  void send(Process& from, ConnectionId id, detail::wire::Message const& message);
  void close(Process& from, ConnectionId id);

  void map(Process& receiver, ConnectionId id);
  void openChannel(Process& process, ConnectionId id, Carrier carrier);
  void signalChannel(Process& process, ConnectionId id);

  /// Sends or receives a chunk, and answers through Process::onWireDone.
  void transmit(Process& process, Job& job);

  /// Its peers are told, unless its whole machine went: then they learn of it when they next send.
  void onKilled(Process& process, bool silently);

  /// Stalls or breaks a random connection, and returns when that will have played out.
  TimePoint strike();

  /// Whether a fault has hit a connection between the two, since forgive().
  bool isFaulty(Host const* from, Host const* to) const { return faulty_.contains({from, to}); }
  bool hasFaults() const { return !faulty_.empty(); }
  void forgive() { faulty_.clear(); }

  Connection& at(ConnectionId id) { return connections_.at(id - 1); }
  std::deque<Connection> const& connections() const { return connections_; }

 private:
  Duration latency() { return world_.dice.upTo(world_.dice.oneIn(8) ? 600us : 100us); }
  void blame(Connection const& connection) { faulty_.emplace(connection.from, connection.to); }

  /// Runs an event at one end, after all that were sent there before, if that end is still open.
  void deliver(Connection& connection, Connection::End to, World::Event event);
  void hangUp(Connection& connection, Connection::End to);
  void match(Connection& connection, std::uint64_t tag);
  void damage(Connection& connection, std::vector<std::byte>& chunk, bool isChecked);

  World& world_;
  Deployment& deployment_;
  std::deque<Connection> connections_;
  std::set<std::pair<Host const*, Host const*>> faulty_;
};

}  // namespace kvferry::sim
