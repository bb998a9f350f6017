#pragma once

#include <list>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "kvferry/detail/copy.hpp"
#include "machine/machine.hpp"
#include "transceiver/sim/network.hpp"
#include "transceiver/sim/pool.hpp"

namespace kvferry::sim {

using detail::transceiver::BlockAccess;

/// The owner of the blocks, who is told of everything that concerns them.
class Caller {
 public:
  /// A copy has entered the blocks, or has done its reading and writing and is about to leave.
  virtual void onCopyLaunched(Job const& job, bool wedges) = 0;
  virtual void onCopyDone(Job const& job) = 0;

  /// The process is about to learn of these.
  virtual void onJobDone(Job const& job) = 0;
  virtual void onMessage(Process const& process, detail::wire::Message const& message) = 0;

  /// The process must later be told what was found.
  virtual void onLookup(Process& process, detail::wire::Find const& lookup) = 0;

  virtual void onLayers(BlockAccess const& fetch, std::span<std::uint32_t const> layers) = 0;
  virtual void onOutcome(BlockAccess const& transfer, Outcome const& outcome) = 0;

 protected:
  ~Caller() = default;
};

/// One run of one rank: a Machine, and simulated lanes and slots that behave as the runtime's do.
/// It stays in memory after its death, as a pool does while a peer maps it.
class Process final : private detail::transceiver::Actions {
 public:
  Process(World& world, Deployment const& deployment, Network& network, Caller& caller, Host& host);

  Host& host() const { return host_; }
  Pool& pool() { return pool_; }
  Pool const& pool() const { return pool_; }
  detail::transceiver::Machine& machine() { return *machine_; }
  detail::transceiver::BoardView board() const { return detail::transceiver::BoardView(boardMemory_); }
  Descriptor const& descriptor() const { return descriptor_; }

  /// Runs an event in this process, and a tick after it. It waits while the process is suspended, and is dropped once
  /// it is dead.
  void after(Duration delay, World::Event event);

  /// The machine gets the message as a frame.
  void onFrame(ConnectionId id, detail::wire::Message const& message);

  void kill(bool silently);
  void suspend(Duration duration);
  bool isAlive() const { return alive_; }
  bool isSuspended() const { return suspended_; }
  TimePoint resumed() const { return resumed_; }

  std::span<std::byte> slot(detail::transceiver::SlotId id) { return slots_.at(id).bytes; }

  /// The length of a chunk that is about to be sent, before any encryption.
  Bytes packedBytes(Job const& job) const { return job.encodedLimit ? slots_.at(*job.slot).encodedBytes : job.bytes; }

  void onWireDone(Job& job, Bytes bytes, std::optional<Error> const& error);

  bool hasJobs() const { return !jobs_.empty(); }
  void requireNothingHeld() const;

  /// It takes no new transfers.
  bool draining = false;

 private:
  struct Slot {
    Direction direction{};
    std::vector<std::byte> bytes;
    bool taken = false;
    ConnectionId holder = 0;  ///< Once a job has it.
    Bytes encodedBytes = 0;
  };

  void run(World::Event const& event);
  void tickAt(TimePoint time);
  Duration lag() { return world_.dice.upTo(world_.dice.oneIn(8) ? 500us : 60us); }

  void launch(Job& job);
  void copy(Job& job);
  void startStage(Job& job);
  void report(Job& job);
  void hold(Job const& job);

  ConnectionId dial(std::string const& address) override { return network_.dial(*this, address); }
  void send(ConnectionId id, detail::wire::Message const& message) override;
  void close(ConnectionId id) override { network_.close(*this, id); }
  void map(ConnectionId id, detail::wire::Welcome const&) override { network_.map(*this, id); }
  void openChannel(ConnectionId id, Carrier carrier, detail::Channel::End, unsigned) override {
    network_.openChannel(*this, id, carrier);
  }
  Bytes bytesMoved(ConnectionId) const override { return 0; }
  void signalChannel(ConnectionId id, std::string const&) override { network_.signalChannel(*this, id); }
  std::size_t freeSlots(Direction direction, bool gpu) const override;
  std::optional<detail::transceiver::SlotId> takeSlot(Direction direction, bool gpu) override;
  void returnSlot(detail::transceiver::SlotId id) override;
  void start(Job job) override;
  void findPrefix(detail::wire::Find lookup) override { caller_.onLookup(*this, lookup); }
  void layersArrived(BlockAccess const& fetch, std::span<std::uint32_t const> layers) override {
    caller_.onLayers(fetch, layers);
  }
  void finish(BlockAccess const& transfer, Outcome outcome) override { caller_.onOutcome(transfer, outcome); }

  World& world_;
  Network& network_;
  Caller& caller_;
  Host& host_;
  bool const mayWedge_;
  Descriptor const descriptor_;
  Pool pool_;
  std::vector<Slot> slots_;
  std::list<Job> jobs_;
  std::vector<std::byte> boardMemory_;
  std::optional<detail::transceiver::OfferBoard> board_;
  std::set<detail::wire::Attempt> posted_;  ///< Its attempts whose grants came from a board.
  std::optional<detail::transceiver::Machine> machine_;

  bool alive_ = true;
  bool suspended_ = false;
  TimePoint resumed_;
  std::vector<World::Event> deferred_;
  TimePoint nextTick_ = TimePoint::max();
};

}  // namespace kvferry::sim
