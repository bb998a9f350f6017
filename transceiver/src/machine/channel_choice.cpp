#include "machine/channel_choice.hpp"

#include <algorithm>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::transceiver {
namespace {

bool has(auto const& items, auto const& item) { return std::ranges::find(items, item) != items.end(); }

wire::Network const& ownNetwork(Settings const& settings) { return settings.self.identity.network.value(); }

/// A link that is unknown could be either.
bool trusts(wire::Network const& node, Link link) {
  if (link == Link::Rdma || link == Link::Tcp) return has(node.trusted, link);
  return has(node.trusted, Link::Rdma) && has(node.trusted, Link::Tcp);
}

[[noreturn]] void refuseInClear(Link link) {
  fail(ErrorCode::LinkRefused,
       "one side runs kvferry 0.1.0, which cannot encrypt the cache: upgrade it, or until then give the other side "
       "--trusted-links {}",
       link == Link::Rdma || link == Link::Tcp ? toString(link) : "rdma,tcp");
}

/// With a peer of release 0.1.0, which has one staged path. A refusal comes before UCX has opened any port for it.
Carrier carrierForOldPeer(Settings const& settings) {
  if (settings.path == Path::Nccl) return Carrier::Nccl;
  auto const& own = ownNetwork(settings);
  if (settings.path != Path::Auto || !settings.hasSecret || trusts(own, Link::Tcp)) return Carrier::Ucx;
  if (!has(own.links, Link::Rdma)) refuseInClear(Link::Tcp);
  if (!trusts(own, Link::Rdma)) refuseInClear(Link::None);
  return Carrier::UcxWithoutTcp;
}

bool bothHave(wire::Network const& own, wire::Network const& peer, Link link) {
  return has(own.links, link) && has(peer.links, link);
}

}  // namespace

std::vector<ChannelChoice> channelChoices(Settings const& settings, wire::Identity const& sender) {
  auto const& self = settings.self.identity;
  auto const shared = [&](char const* path) { return has(self.paths, path) && has(sender.paths, path); };
  if (shared("nccl")) return {{Carrier::Nccl}};
  std::vector<ChannelChoice> choices;
  if (shared("ucx")) {
    if (!sender.network) return {{carrierForOldPeer(settings)}};
    auto const& own = ownNetwork(settings);
    auto const& peer = *sender.network;
    bool const avoidsTcp = has(self.paths, "tcp") || has(sender.paths, "tcp");
    if (!avoidsTcp || bothHave(own, peer, Link::Rdma) ||
        (own.host == peer.host && bothHave(own, peer, Link::SharedMemory))) {
      auto const carrier = avoidsTcp ? Carrier::UcxWithoutTcp : Carrier::Ucx;
      choices.push_back({carrier});
      if (own.gpuSlots || peer.gpuSlots) choices.push_back({carrier, true});
    }
    if (avoidsTcp && !shared("tcp")) choices.push_back({Carrier::Ucx, true});
  }
  if (shared("tcp")) choices.push_back({Carrier::Tcp, true});
  return choices;
}

std::string whyOnlyTcp(Settings const& settings, wire::Identity const& sender) {
  auto const& own = ownNetwork(settings);
  auto const peer = sender.network.value_or(wire::Network{});
  if (!own.problem.empty()) return "UCX did not start at the receiving end: " + own.problem;
  if (!peer.problem.empty()) return "UCX did not start at the sending end: " + printable(peer.problem, 300);
  if (!has(sender.paths, "ucx")) return "TCP was asked for at the sending end";
  return fmt::format(
      "{}, and UCX has no RDMA device at {}",
      own.host != peer.host ? "the peer is on another host, container or user" : "UCX's shared memory is off",
      has(own.links, Link::Rdma)    ? "the sending end"
      : has(peer.links, Link::Rdma) ? "the receiving end"
                                    : "both ends");
}

wire::Open openMessage(ChannelChoice choice, unsigned lanes, wire::Identity const& sender) {
  if (!sender.network) return {lanes};
  auto const* const path = choice.carrier == Carrier::Tcp ? "tcp" : choice.carrier == Carrier::Nccl ? "nccl" : "ucx";
  return {lanes, path, choice.carrier == Carrier::UcxWithoutTcp, choice.hostSlots};
}

ChannelChoice choiceIn(Settings const& settings, wire::Open const& open) {
  auto const path = open.path.value_or(settings.path == Path::Nccl ? "nccl" : "ucx");
  if (!has(settings.self.identity.paths, path)) {
    fail(ErrorCode::Protocol, "the peer asked for a data channel over '{}', which was not on offer", printable(path));
  }
  if (!open.path) return {carrierForOldPeer(settings)};
  auto const ucx = open.withoutTcp.value_or(false) ? Carrier::UcxWithoutTcp : Carrier::Ucx;
  return {path == "tcp" ? Carrier::Tcp : path == "nccl" ? Carrier::Nccl : ucx, open.hostSlots.value_or(false)};
}

ChannelTerms termsOf(Settings const& settings, std::optional<wire::Network> const& peer, ChannelChoice choice,
                     Channel::Ready const& ready) {
  auto const& own = ownNetwork(settings);
  // Between containers, UCX has CUDA IPC only beside a network link, which carries whatever is not in a GPU slot.
  bool const usesNetwork = ready.link == Link::CudaIpc ? !ready.sameHost : ready.link != Link::SharedMemory;
  ChannelTerms terms{.link = ready.link, .reason = ready.reason};
  terms.encrypted = settings.hasSecret && usesNetwork && choice.carrier != Carrier::Nccl &&
                    !(trusts(own, ready.link) && (!peer || trusts(*peer, ready.link)));
  if (terms.encrypted && !peer) refuseInClear(ready.link);

  if (peer && own.codec && peer->codec >= own.codec) {
    bool const always = own.alwaysEncodes.value_or(false) || peer->alwaysEncodes.value_or(false);
    terms.compression = always ? Compression::On : Compression::Auto;
  }

  bool const onHost = terms.encrypted || choice.hostSlots;
  terms.gpuSlots = ready.gpuSlots && !onHost;
  if (ready.link == Link::CudaIpc && onHost) {
    terms.link = !usesNetwork ? Link::SharedMemory : peer && bothHave(own, *peer, Link::Rdma) ? Link::Rdma : Link::Tcp;
  }
  if (terms.encrypted && (ready.link == Link::Rdma || ready.link == Link::CudaIpc)) {
    terms.reason += fmt::format("{}the CPU encrypts each chunk, which --trusted-links {} at both ends would spare",
                                terms.reason.empty() ? "" : "; ", ready.link == Link::Rdma ? "rdma" : "rdma,tcp");
  }
  return terms;
}

bool isElsewhere(Settings const& settings, std::optional<wire::Network> const& peer) {
  return peer && peer->host != ownNetwork(settings).host;
}

}  // namespace kvferry::detail::transceiver
