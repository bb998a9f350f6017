#pragma once

#include <cstdint>
#include <optional>

#include "channel/signal.hpp"
#include "kvferry/detail/system.hpp"

namespace kvferry::detail::transport::ucx {

/// A nameless file that a sending end keeps open until it has let go of the channel. A process that can see it under
/// /proc is on the same host and may share memory with its owner, and can tell when the owner closed or exited.
class Marker {
 public:
  Marker();
  void describeIn(ChannelSignal& signal) const;

 private:
  std::uint64_t name_;
  FileDescriptor file_;
};

class PeerMarker {
 public:
  /// Nothing unless the signal describes a marker of this user's that is visible from here.
  static std::optional<PeerMarker> find(ChannelSignal const& signal);

  bool present() const;

 private:
  std::string path_;
  std::string target_;
};

}  // namespace kvferry::detail::transport::ucx
