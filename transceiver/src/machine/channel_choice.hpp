#pragma once

#include <string>
#include <vector>

#include "kvferry/transceiver_options.hpp"
#include "machine/actions.hpp"

/// Which data channel two nodes get, and whether it is encrypted. Both ends work from the same two greetings.
namespace kvferry::detail::transceiver {

struct ChannelChoice {
  Carrier carrier = Carrier::Tcp;
  bool hostSlots = false;  ///< Even if the link would gain from the GPU's.
};

/// What a receiver tries, fastest first. It is empty if there is no staged path in common. Throws LinkRefused.
std::vector<ChannelChoice> channelChoices(Settings const& settings, wire::Identity const& sender);

/// Why the first of those is TCP.
std::string whyOnlyTcp(Settings const& settings, wire::Identity const& sender);

/// A choice to and from the wire. Reading throws Protocol for a path that is not on offer, and LinkRefused.
wire::Open openMessage(ChannelChoice choice, unsigned lanes, wire::Identity const& sender);
ChannelChoice choiceIn(Settings const& settings, wire::Open const& open);

/// How one end uses a channel that has come up.
struct ChannelTerms {
  Link link = Link::None;
  bool encrypted = false;
  bool gpuSlots = false;
  std::string reason;  ///< Why it is not faster.
  Compression compression = Compression::Off;
};

/// Throws LinkRefused if chunks must be encrypted, and the peer cannot do that.
ChannelTerms termsOf(Settings const& settings, std::optional<wire::Network> const& peer, ChannelChoice choice,
                     Channel::Ready const& ready);

/// Whether the peer is known to be on another host, or in another container.
bool isElsewhere(Settings const& settings, std::optional<wire::Network> const& peer);

}  // namespace kvferry::detail::transceiver
