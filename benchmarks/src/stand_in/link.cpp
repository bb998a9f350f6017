#include "stand_in/link.hpp"

namespace kvferry::benchmarks {

Transceiver StandInLink::transceiver(Layout layout, TransceiverOptions options) {
  detail::Lock const lock(mutex_);
  auto& relay = relays_.emplace_back(roundTrip_ / 2);
  options.path = Path::Ucx;
  options.listen = "127.0.0.1:0";
  options.advertise = relay.address().toString();
  auto node = detail::OwnTransport::transceiver(std::move(layout), std::move(options), transports_);
  relay.forwardTo(detail::Address::parse(node.listenAddress()));
  return node;
}

}  // namespace kvferry::benchmarks
