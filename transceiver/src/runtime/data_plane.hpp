#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "kvferry/detail/sharing.hpp"
#include "runtime/gpu_worker.hpp"
#include "runtime/lane.hpp"
#include "runtime/mapper.hpp"
#include "runtime/staging.hpp"
#include "runtime/transports.hpp"

namespace kvferry::detail::transceiver {

/// Owns whatever moves bytes: the lanes, the GPU's worker, the transports and their channels, staging and mappings. For
/// one thread at a time, and one more that helps.
class DataPlane {
 public:
  /// Called from the data plane's own threads.
  struct Events {
    std::function<void(std::vector<Job>&)> jobsDone;
    std::function<void()> slotsAdded;

    /// A channel's transport has started, so call resumeChannel().
    std::function<void(ConnectionId)> transportStarted;
    std::function<void(std::exception_ptr)> failed;
  };

  DataPlane(Layout const& layout, TransceiverOptions const& options, TransportFactory const& ownTransport,
            std::string const& listenHost, Recorder& recorder, Events const& events);
  ~DataPlane();

  Tuning const& tuning() const { return tuning_; }
  Staging& staging() { return *staging_; }
  Mapper& mapper() { return *mapper_; }

  /// Null if the pool cannot be mapped.
  OfferBoard* board() { return board_ ? &*board_ : nullptr; }

  /// Fills in what a peer needs to know of the pool and the staging.
  void introduce(wire::Welcome& self) const;

  struct ChannelRequest {
    Carrier carrier = Carrier::Tcp;
    Channel::End end = Channel::End::Sending;
    unsigned lanes = 1;
    ControlPlane::Session session;
    Channel::Events events;
  };

  /// A failure goes to the request's events.
  void openChannel(ConnectionId connection, ChannelRequest request);
  void resumeChannel(ConnectionId connection);
  void adopt(DataPreface const& preface, FileDescriptor socket);
  Bytes bytesMoved(ConnectionId connection) const;
  void signalChannel(ConnectionId connection, std::string const& bytes);
  void closeChannel(ConnectionId connection);
  void closeChannels();

  /// The threads are woken for their jobs together, at the next commit().
  void start(Job job);
  void commit();

  // For a caller's thread, which may be faster than waking one of ours. Neither waits for anything.

  /// Launches a direct copy on the GPU, or sees one end.
  void helpGpu();

  /// Makes one of this transfer's direct copies on the CPU, if no lane has seen it yet. Returns whether there was one.
  bool helpCpu(BlockAccess const& access);

  /// Tells the lanes to stop. Returns false if one, or the GPU's worker, is still waiting for the GPU at `deadline`.
  bool canStopBy(TimePoint deadline);

  void describe(StagingStatus& status) const;

 private:
  struct DataChannel {
    ChannelRequest request;
    std::shared_ptr<Channel> channel;  ///< Null while its transport starts,
    std::vector<std::string> signals;  ///< and these wait for it.
  };

  void startTransports(TransceiverOptions const& options, TransportFactory const& ownTransport,
                       std::string const& listenHost, Events const& events);
  void exportPool(TransceiverOptions const& options);
  bool needsGpu(Job const& job) const;
  void stop();

  Tuning tuning_;
  WorkContext const context_;
  std::function<void(ConnectionId)> const transportStarted_;
  std::string poolProblem_;

  // Each is used by those after it: transports wake the lanes and hold the registrations, and jobs hold mappings.
  std::unique_ptr<Export> export_;
  std::unique_ptr<Export> boardExport_;
  std::optional<OfferBoard> board_;
  std::optional<Mapper> mapper_;
  std::optional<Staging> staging_;
  std::vector<std::unique_ptr<Lane>> lanes_;
  std::optional<GpuWorker> gpu_;
  std::unique_ptr<Transports> transports_;
  std::unordered_map<ConnectionId, DataChannel> channels_;

  std::vector<bool> lanesToWake_;
  bool wakesGpu_ = false;
  std::unique_ptr<Copier> const helpersCopier_ = Copier::create(Memory::host());
};

}  // namespace kvferry::detail::transceiver
