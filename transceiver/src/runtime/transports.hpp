#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <optional>

#include "kvferry/detail/own_transport.hpp"
#include "kvferry/detail/work_queue.hpp"
#include "runtime/staged_paths.hpp"

namespace kvferry::detail::transceiver {

/// A node's transports, one for each row of its option. Thread-safe.
class Transports {
 public:
  /// Starts those that do not wait for demand, and throws what one that must start does.
  Transports(Path option, TransportFactory ownTransport, Transport::Options options, UcxOptions ucx,
             std::function<void(std::exception_ptr)> onError);

  /// The first that started. The slots are registered with it alone, and only it may use those on a GPU.
  Transport& primary() const { return *running_[primaryRow_].load(); }

  /// Goes on without the primary, or throws `error` if that is not allowed. Only before the lanes have started.
  void giveUpPrimary(Error const& error);

  bool has(Carrier carrier) const { return std::ranges::count(rows_, carrier, &StagedPath::carrier) != 0; }

  /// Null if it has not started.
  Transport* find(Carrier carrier) const { return running_[rowOf(carrier)].load(); }

  /// Starts it on another thread, which then calls `done` with why it could not, if it could not.
  void start(Carrier carrier, std::function<void(std::optional<Error>)> done);
  void stopStarting() { starter_.close(); }

  void forEach(auto visit) const {
    for (auto const& entry : running_) {
      if (auto* const transport = entry.load()) visit(*transport);
    }
  }

  /// Fills in the paths, and the links of the network.
  void introduce(wire::Identity& self) const;

 private:
  std::size_t rowOf(Carrier carrier) const;
  void create(std::size_t row);
  void giveUp(std::size_t row, Error const& error);

  std::span<StagedPath const> const rows_;
  TransportFactory const ownTransport_;
  Transport::Options const options_;
  UcxOptions const ucx_;
  std::string problem_;  ///< Why the row that may fail did.
  std::array<std::unique_ptr<Transport>, kMostTransports> owned_;
  std::array<std::atomic<Transport*>, kMostTransports> running_{};
  std::size_t primaryRow_ = 0;
  WorkQueue starter_;
};

}  // namespace kvferry::detail::transceiver
