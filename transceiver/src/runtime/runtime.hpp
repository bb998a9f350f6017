#pragma once

#include <atomic>
#include <concepts>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "machine/machine.hpp"
#include "runtime/condition_poller.hpp"
#include "runtime/data_plane.hpp"
#include "runtime/transfer_table.hpp"

namespace kvferry::detail::transceiver {

/// Runs a Machine against the real world: the control thread feeds it events, and the data plane carries out its jobs.
///
/// The control thread never waits and never runs the caller's code. Pins, conditions and watchers run on `callbacks_`.
/// A direct transfer can be shorter than a thread's wake-up, so its events run on whichever thread has them, if the
/// machine is free. What they send is left for the control thread.
/// An unexpected exception on any thread stops the machine for good, and ends every transfer with Internal.
class Runtime final : private Actions, private ControlPlane::Handler {
 public:
  Runtime(std::shared_ptr<Layout const> layout, TransceiverOptions const& options, TransportFactory const& ownTransport,
          TransferTable& table);
  ~Runtime() override { shutDown(); }

  Descriptor const& descriptor() const { return descriptor_; }
  std::string const& listenAddress() const { return listenAddress_; }

  /// Runs `event` on the control thread, unless that has stopped. Thread-safe.
  void post(std::invocable<Machine&> auto event) noexcept {
    try {
      control_->post([this, event = std::move(event)]() mutable { withMachine(event); });
    } catch (...) {
      onFault(std::current_exception());
    }
  }

  /// These run here, or are posted. An offer that runs here is on the board when this returns.
  void offer(OfferRequest request);
  void fetch(FetchRequest request, TransferState& state, bool isPinned);

  /// For a caller who waits, or polls: moves direct copies on, until the fetch has ended or there is nothing to do.
  void help(TransferState const& state, Duration timeout) noexcept;
  void helpOnce() noexcept;

  void release(std::string id, FetchPlan plan);

  /// Gives an offer of the prefix that the table has admitted, or nothing. It runs on a thread of its own.
  using PrefixFinder = std::function<std::optional<OfferRequest>(wire::Find const&)>;
  void servePrefixes(PrefixFinder finder);

  /// Runs the caller's code on the thread for that, or here once that has stopped.
  void callBack(WorkQueue::Task task) {
    auto const runOnce = [held = std::make_shared<WorkQueue::Task>(std::move(task))] {
      std::exchange(*held, nullptr)();
    };
    if (!callbacks_.post(runOnce)) runOnce();
  }

  /// The gate for the machine, from the caller's `after`.
  std::shared_ptr<Gate> capture(After const& after) { return conditions_.wrap(Gate::capture(after, layout_->memory)); }

  /// Whether a release or a renewal has yet to be handed to a connection, or given up.
  bool hasUnsentNotes();

  /// Ends every transfer, in bounded time, and stops the threads. Returns false if the GPU may still use the blocks or
  /// the staging, in which case nothing has been freed and this object must never be destroyed.
  bool close() noexcept;

  void describe(Status& status);
  std::vector<TraceEvent> takeTrace() { return recorder_.takeTrace(); }

 private:
  /// Does nothing once the machine has stopped.
  void withMachine(auto&& event) noexcept {
    Lock const lock(mutex_);
    runLocked(event);
  }

  void runLocked(auto&& event) noexcept KVFERRY_REQUIRES(mutex_) {
    if (!machine_ || table_.hasFault()) return;
    machine_->setTime(Clock::now());
    try {
      event(*machine_);
    } catch (...) {
      onFault(std::current_exception());
    }
  }

  /// Runs an event that dials nobody and opens nothing, unless the machine stays busy. wakeControl() must follow.
  bool tryHere(auto&& event) noexcept;
  void wakeControl() noexcept {
    post([](Machine&) {});
  }

  void helpWith(auto&& action) noexcept;

  /// For the machine's own calls, which withMachine() makes under the lock.
  DataPlane& data() const {
    mutex_.assumeHeld();
    return *data_;
  }

  Settings settingsFor(TransceiverOptions const& options, bool hasSecret) const;
  void sendNow(ConnectionId connection, wire::Message const& message);
  void flushOutbox();
  void reportJobs(std::vector<Job>& jobs);
  void stopFinding();
  void failTransfers();
  void shutDown() noexcept;

  // Actions
  ConnectionId dial(std::string const& address) override { return control_->dial(Address::parse(address)); }
  void send(ConnectionId connection, wire::Message const& message) override;
  void close(ConnectionId connection) override;
  void map(ConnectionId connection, wire::Welcome const& welcome) override;
  void openChannel(ConnectionId connection, Carrier carrier, Channel::End end, unsigned lanes) override;
  void signalChannel(ConnectionId id, std::string const& bytes) override { data().signalChannel(id, bytes); }
  Bytes bytesMoved(ConnectionId connection) const override { return data().bytesMoved(connection); }
  std::size_t freeSlots(Direction way, bool gpu) const override { return data().staging().freeSlots(way, gpu); }
  std::optional<SlotId> takeSlot(Direction way, bool gpu) override { return data().staging().take(way, gpu); }
  void returnSlot(SlotId slot) override { data().staging().giveBack(slot); }
  void start(Job job) override;
  void findPrefix(wire::Find lookup) override;
  void layersArrived(BlockAccess const& fetch, std::span<std::uint32_t const> layers) override {
    table_.layersArrived(fetch, layers);
  }
  void finish(BlockAccess const& transfer, Outcome outcome) override;

  // ControlPlane::Handler
  void onAccepted(ConnectionId connection, std::string const& remote) override;
  void onDialled(ConnectionId connection) override;
  void onFrame(ConnectionId connection, std::span<std::uint8_t const> frame) override;
  void onDataConnection(DataPreface const& preface, FileDescriptor socket) override;
  void onClosed(ConnectionId connection, Error const& error) override;
  TimePoint onIdle() override;
  void onFault(std::exception_ptr error) noexcept override;  ///< Also called from every other thread.

  std::shared_ptr<Layout const> const layout_;
  TransferTable& table_;
  Duration const copyPatience_;
  Recorder recorder_;
  Descriptor descriptor_;
  std::string listenAddress_;
  std::atomic<std::size_t> postedReleases_ = 0;
  std::atomic<bool> hasMapped_ = false;  ///< Some fetch has been direct.
  bool hasBoard_ = false;
  Duration waitSpin_{};

  WorkQueue callbacks_;
  ConditionPoller conditions_{callbacks_};
  std::unique_ptr<ControlPlane> control_;

  /// The cache may have to bring a prefix back from the host tier, which outcomes should not wait for.
  Mutex findingMutex_;
  std::shared_ptr<PrefixFinder const> finder_ KVFERRY_GUARDED_BY(findingMutex_);
  std::unique_ptr<WorkQueue> finding_ KVFERRY_GUARDED_BY(findingMutex_);

  Mutex jobsMutex_;
  std::vector<Job> jobsDone_ KVFERRY_GUARDED_BY(jobsMutex_);
  bool jobsPosted_ KVFERRY_GUARDED_BY(jobsMutex_) = false;

  /// The control thread holds it through each event. It lets describe() look in from another thread.
  mutable Mutex mutex_;
  std::unique_ptr<DataPlane> data_ KVFERRY_GUARDED_BY(mutex_);
  std::unique_ptr<Machine> machine_ KVFERRY_GUARDED_BY(mutex_);
  bool isOffThread_ KVFERRY_GUARDED_BY(mutex_) = false;
  Bytes directBytesStarted_ KVFERRY_GUARDED_BY(mutex_) = 0;

  /// What events that ran elsewhere have sent, in order. No message stands for closing the connection.
  std::vector<std::pair<ConnectionId, std::optional<wire::Message>>> outbox_ KVFERRY_GUARDED_BY(mutex_);

  /// One caller at a time helps. It is only ever tried, except to clear `helped_`.
  Mutex helpMutex_;
  DataPlane* helped_ KVFERRY_GUARDED_BY(helpMutex_) = nullptr;
};

}  // namespace kvferry::detail::transceiver
