#pragma once

#include <memory>
#include <vector>

#include "machine/fetch/peer_route.hpp"

namespace kvferry::detail::transceiver {

/// Reads the sender's pool through a mapping.
class DirectRoute final : public PeerRoute {
 public:
  DirectRoute(MachineContext& context, ConnectionId connection, std::shared_ptr<Mapping const> mapping)
      : PeerRoute(context, connection, mapping->lanes), mapping_(std::move(mapping)) {}

  std::optional<wire::Grant> readBoard(SourceFetch& source, wire::Fetch& fetch) override;
  void onGrant(SourceFetch& source, wire::Grant& grant) override;
  void onSegment(SourceFetch& source, wire::Segment& segment) override;

 private:
  bool reserve(Job& job) override;
  Bytes cut(SourceFetch& source, Job& job) override;
  void launch(Job job) override;
  std::optional<Bytes> cutSlice(SourceFetch& source, Job& job);

  std::shared_ptr<Mapping const> mapping_;
  std::vector<std::uint8_t> record_;
  std::vector<Tokens> sliceEnds_;
};

}  // namespace kvferry::detail::transceiver
