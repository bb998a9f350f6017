#pragma once

#include <functional>
#include <memory>

#include "kvferry/detail/transport.hpp"
#include "kvferry/transceiver.hpp"

namespace kvferry::detail {

using TransportFactory = std::function<std::unique_ptr<Transport>(Transport::Options const&)>;

struct OwnTransport {
  /// A transceiver on the path `ucx`, with this transport in UCX's place. The benchmarks' stand-in link is one.
  static Transceiver transceiver(Layout layout, TransceiverOptions options, TransportFactory const& factory);
};

}  // namespace kvferry::detail
