#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "kvferry/detail/sharing.hpp"
#include "machine/machine.hpp"
#include "runtime/lane.hpp"
#include "runtime/ledger.hpp"
#include "runtime/mapper.hpp"
#include "runtime/staging.hpp"

namespace kvferry::detail {

/// Runs a Machine against the real world: the control thread feeds it events, and lanes carry out its jobs.
class Engine final : private Actions, private ControlPlane::Handler {
 public:
  Engine(std::shared_ptr<Layout const> layout, TransceiverOptions const& options, Ledger& ledger);
  ~Engine() override;

  Descriptor const& descriptor() const { return descriptor_; }
  std::string const& listenAddress() const { return listenAddress_; }

  /// Runs `event` on the control thread, unless that has stopped. Thread-safe.
  void post(std::function<void(Machine&)> event);

  /// Posts an offer, and keeps the control thread awake for a fetch that is likely to be direct.
  void offer(OfferRequest request);

  void release(std::string id, Itinerary itinerary);

  /// Whether a release or a renewal has yet to be handed to a connection, or given up.
  bool hasUnsentNotes();

  /// Stops the control thread and the lanes, and frees what they used. Call it once every transfer has ended.
  void shutDown();

  /// Only stops the control thread, for when the GPU may still use the rest.
  void stopListening() { control_->stop(); }

  void describe(Status& status);
  std::vector<TraceEvent> takeTrace() { return recorder_.takeTrace(); }

 private:
  void startDataPlane(TransceiverOptions const& options);
  Settings settingsFor(TransceiverOptions const& options);
  void anticipate(wire::Message const& sent);
  void reportJobs(std::vector<Job>& jobs);

  /// Locks the machine and tells it the time.
  std::unique_lock<std::mutex> enter();

  // Actions
  ConnectionId dial(std::string const& address) override;
  void send(ConnectionId connection, wire::Message const& message) override;
  void close(ConnectionId connection) override;
  void map(ConnectionId connection, wire::Welcome const& welcome) override;
  void openChannel(ConnectionId connection, Channel::End end, unsigned lanes) override;
  void signalChannel(ConnectionId connection, std::string const& bytes) override;
  std::size_t freeSlots(Direction direction, bool gpu) const override { return staging_->freeSlots(direction, gpu); }
  std::optional<SlotId> takeSlot(Direction direction, bool gpu) override { return staging_->take(direction, gpu); }
  void returnSlot(SlotId slot) override { staging_->giveBack(slot); }
  void start(Job job) override;
  void layersArrived(BlockAccess const& fetch, std::span<std::uint32_t const> layers) override;
  void finish(BlockAccess const& transfer, Outcome outcome) override;

  // ControlPlane::Handler
  void onAccepted(ConnectionId connection, std::string const& remote) override;
  void onDialled(ConnectionId connection) override;
  void onFrame(ConnectionId connection, std::span<std::uint8_t const> frame) override;
  void onClosed(ConnectionId connection, Error const& error) override;
  TimePoint onIdle() override;

  std::shared_ptr<Layout const> const layout_;
  Ledger& ledger_;
  Tuning tuning_;
  Recorder recorder_;
  Lane::Shared const shared_;
  Descriptor descriptor_;
  std::string listenAddress_;

  std::unique_ptr<ControlPlane> control_;
  std::unique_ptr<Export> export_;
  std::optional<Mapper> mapper_;
  std::vector<std::unique_ptr<Lane>> lanes_;
  std::unique_ptr<Transport> transport_;

  std::mutex jobsMutex_;
  std::vector<Job> jobsDone_;
  bool jobsPosted_ = false;

  /// The control thread holds it through each event. It lets describe() look in from another thread.
  std::mutex mutex_;
  std::optional<Machine> machine_;
  std::unique_ptr<Staging> staging_;
  std::unordered_map<ConnectionId, std::shared_ptr<Channel>> channels_;
  std::atomic<std::size_t> postedReleases_ = 0;
  bool servesDirect_ = false;  ///< The last grant was for the direct path.
};

}  // namespace kvferry::detail
