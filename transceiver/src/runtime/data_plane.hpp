#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "kvferry/detail/sharing.hpp"
#include "runtime/lane.hpp"
#include "runtime/mapper.hpp"
#include "runtime/staging.hpp"
#include "runtime/transports.hpp"

namespace kvferry::detail::transceiver {

/// Owns whatever moves bytes: the lanes, the transports and their channels, staging and mappings. For one thread at a
/// time.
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

  /// The lanes see their jobs together, at the next commit(), so that small ones can share a kernel.
  void start(Job job);
  void commit();

  /// Keeps the lane that makes a GPU's direct copies from sleeping.
  void stayAwake(TimePoint until) { lanes_.front()->stayAwake(until); }

  /// Tells the lanes to stop. Returns false if one is still waiting for the GPU at `deadline`.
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
  void stop();

  Tuning tuning_;
  Lane::Shared const shared_;
  std::function<void(ConnectionId)> const transportStarted_;
  std::string poolProblem_;

  // Each is used by those after it: transports wake the lanes and hold the registrations, and jobs hold mappings.
  std::unique_ptr<Export> export_;
  std::optional<Mapper> mapper_;
  std::optional<Staging> staging_;
  std::vector<std::unique_ptr<Lane>> lanes_;
  std::unique_ptr<Transports> transports_;
  std::unordered_map<ConnectionId, DataChannel> channels_;
};

}  // namespace kvferry::detail::transceiver
