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

namespace kvferry::detail::transceiver {

/// Owns whatever moves bytes: the lanes, the transport and its channels, staging and mappings. For one thread at a
/// time.
class DataPlane {
 public:
  /// Called from the data plane's own threads.
  struct Events {
    std::function<void(std::vector<Job>&)> jobsDone;
    std::function<void()> slotsAdded;
    std::function<void(std::exception_ptr)> failed;
  };

  DataPlane(Layout const& layout, TransceiverOptions const& options, std::string const& listenHost, Recorder& recorder,
            Events const& events);
  ~DataPlane();

  Tuning const& tuning() const { return tuning_; }
  Staging& staging() { return *staging_; }
  Mapper& mapper() { return *mapper_; }

  /// Fills in what a peer needs to know of the pool and the staging.
  void introduce(wire::Welcome& self) const;

  /// Throws what the transport does.
  void openChannel(ConnectionId connection, Channel::End end, unsigned lanes, Channel::Events const& events);
  void signalChannel(ConnectionId connection, std::string const& bytes);
  void closeChannel(ConnectionId connection);
  void closeChannels();

  /// The lanes see their jobs together, at the next commit(), so that small ones can share a kernel.
  void start(Job job);
  void commit();

  /// Keeps the lane that makes a GPU's direct copies from sleeping.
  void stayAwake(TimePoint until) { lanes_.front()->stayAwake(until); }

  void describe(StagingStatus& status) const;

 private:
  void startTransport(TransceiverOptions const& options, std::string const& listenHost, Events const& events);
  void stop();

  Tuning tuning_;
  Lane::Shared const shared_;
  std::string poolProblem_;

  // Each is used by those after it: the transport wakes the lanes and holds the registrations, and jobs hold mappings.
  std::unique_ptr<Export> export_;
  std::optional<Mapper> mapper_;
  std::optional<Staging> staging_;
  std::vector<std::unique_ptr<Lane>> lanes_;
  std::unique_ptr<Transport> transport_;
  std::unordered_map<ConnectionId, std::shared_ptr<Channel>> channels_;
};

}  // namespace kvferry::detail::transceiver
