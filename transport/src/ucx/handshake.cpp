#include "ucx/handshake.hpp"

#include <algorithm>

#include "kvferry/detail/check.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::transport::ucx {
namespace {

/// Below this, UCX's own messages may not fit.
constexpr Bytes kSmallestSegment = 2_KiB;

std::string addressField(unsigned lane) { return fmt::format("address{}", lane); }

void checkAddress(std::string const& address, Capabilities const& own, Capabilities const& peer) {
  if (address.size() < 8) fail(ErrorCode::Protocol, "the peer's UCX address has only {} bytes", address.size());
  if (unsigned const format = addressFormat(address); format > kNewestAddressFormat) {
    fail(ErrorCode::Mismatch, "UCX {} cannot read address format {} of UCX {}", own.version, format, peer.version);
  }
}

}  // namespace

Handshake::Handshake(Channel::End end, unsigned lanes, Channel::Events events, Capabilities own,
                     std::function<void(unsigned)> wake)
    : ChannelSession("ucx", end, lanes, std::move(events), std::move(wake)),
      own_(std::move(own)),
      awaited_(end == Channel::End::Sending ? Awaited::Welcome : Awaited::Hello),
      ownAddresses_(lanes) {}

void Handshake::start() {
  SessionLock const lock(mutex_);
  if (end() == Channel::End::Receiving) return;
  auto hello = introduction("hello").setBlob(addressField(0), own_.address);
  if (own_.sharedMemory) marker_.emplace().describeIn(hello);
  if (!own_.gpuSample.empty()) hello.setText("gpu_uuid", own_.gpuUuid).setText("gpu_sample", own_.gpuSample);
  sendSignal(hello);
}

ChannelSignal Handshake::introduction(std::string type) const {
  auto signal = greeting(std::move(type));
  if (own_.devicesUnknown) signal.setNumber("devices_unknown", 1);
  return signal.setText("ucx", own_.version)
      .setNumber("tcp_segment", own_.segments.tcpReceive)
      .setNumber("shm_segment", own_.segments.sharedMemory)
      .setNumber("tcp_only", own_.tcpOnly)
      .setNumber("shm", own_.sharedMemory)
      .setNumber("rdma", own_.rdma)
      .setNumber("gpu", own_.gpu)
      .setNumber("cuda", own_.cuda)
      .setNumber("gpu_direct", own_.gpuDirectRdma);
}

void Handshake::readIntroduction(ChannelSignal const& introduction) {
  checkGreeting(introduction);
  peer_ = {.version = printable(introduction.text("ucx"), 20),
           .segments = {.tcpReceive = introduction.number("tcp_segment"),
                        .sharedMemory = introduction.number("shm_segment")},
           .tcpOnly = introduction.flag("tcp_only"),
           .devicesUnknown = introduction.flag("devices_unknown"),
           .sharedMemory = introduction.flag("shm"),
           .rdma = introduction.flag("rdma"),
           .gpu = introduction.flag("gpu"),
           .cuda = introduction.flag("cuda"),
           .gpuDirectRdma = introduction.flag("gpu_direct")};
  if (!peer_.version.starts_with(own_.version.substr(0, own_.version.find('.') + 1))) {
    detail::fail(ErrorCode::Mismatch, "UCX {} cannot talk to UCX {}", own_.version, peer_.version);
  }
  if (std::min(peer_.segments.tcpReceive, peer_.segments.sharedMemory) < kSmallestSegment) {
    detail::fail(
        ErrorCode::Mismatch,
        "UCX_TCP_RX_SEG_SIZE and UCX_MM_SEG_SIZE must be at least {}: one end has {} and {}, the other {} and {}",
        kSmallestSegment, peer_.segments.tcpReceive, peer_.segments.sharedMemory, own_.segments.tcpReceive,
        own_.segments.sharedMemory);
  }
  terms_.peerVersion = peer_.version;
  terms_.peerSegments = peer_.segments;
}

void Handshake::handle(ChannelSignal const& signal) {
  if (arrived(signal, "hello", awaited_, Awaited::Hello, Awaited::Ready)) {
    onHello(signal);
  } else if (arrived(signal, "welcome", awaited_, Awaited::Welcome, Awaited::Heard)) {
    onWelcome(signal);
  } else if (arrived(signal, "dialled", awaited_, Awaited::Dialled, Awaited::Ready)) {
    onDialled(signal);
  } else if (arrived(signal, "heard", awaited_, Awaited::Heard, Awaited::Working)) {
    finishIfProbed();
  } else if (arrived(signal, "ready", awaited_, Awaited::Ready, Awaited::Working)) {
    onReady(signal);
  }
}

void Handshake::onHello(ChannelSignal const& signal) {
  readIntroduction(signal);
  if (own_.sharedMemory) terms_.peerMarker = PeerMarker::find(signal);
  terms_.sameHost = terms_.peerMarker.has_value();
  terms_.key = randomWord();
  terms_.addresses = addressesIn(signal, 1);
  if (terms_.sameHost && own_.ipcGpu.isCuda() && signal.has("gpu_sample") && signal.text("gpu_uuid") != own_.gpuUuid) {
    terms_.peerGpuSample = signal.text("gpu_sample");
  }
  agree(/*onlyTcpFound=*/false);
  if (terms_.sameHost || plainTcp_) awaited_ = Awaited::Dialled;
}

void Handshake::laneFoundOnlyTcp() {
  SessionLock const lock(mutex_);
  plainTcp_ = true;
  awaited_ = Awaited::Dialled;
}

void Handshake::laneCannotMapPeerGpu(std::string const& why) {
  SessionLock const lock(mutex_);
  whyNoCudaIpc_ = why;
}

void Handshake::laneListens(unsigned lane, std::string address) {
  SessionLock const lock(mutex_);
  KVFERRY_CHECK(agreed_ && ownAddresses_.at(lane).empty());
  ownAddresses_[lane] = std::move(address);
  if (std::ranges::any_of(ownAddresses_, &std::string::empty)) return;
  ChannelSignal signal("dialled");
  if (end() == Channel::End::Receiving) {
    signal = introduction("welcome");
    signal.setNumber("key", terms_.key).setNumber("same_host", terms_.sameHost).setNumber("plain_tcp", plainTcp_);
    if (!whyNoCudaIpc_.empty()) signal.setText("no_cuda_ipc", whyNoCudaIpc_);
  }
  for (unsigned i = 0; i < lanes(); ++i) signal.setBlob(addressField(i), ownAddresses_[i]);
  sendSignal(signal);
}

std::vector<std::string> Handshake::addressesIn(ChannelSignal const& signal, unsigned count) const {
  std::vector<std::string> addresses;
  for (unsigned lane = 0; lane < count; ++lane) {
    checkAddress(addresses.emplace_back(signal.blob(addressField(lane))), own_, peer_);
  }
  return addresses;
}

void Handshake::onDialled(ChannelSignal const& signal) {
  returnAddresses_ = addressesIn(signal, lanes());
  dialled_.store(true, std::memory_order_release);
  wakeLanes();
}

void Handshake::onWelcome(ChannelSignal const& signal) {
  readIntroduction(signal);
  terms_.key = signal.number("key");
  terms_.sameHost = signal.flag("same_host");
  if (terms_.sameHost && !marker_) detail::fail(ErrorCode::Protocol, "the peer chose shared memory, which is off here");
  if (!terms_.sameHost) marker_.reset();
  terms_.addresses = addressesIn(signal, lanes());
  if (signal.has("no_cuda_ipc")) whyNoCudaIpc_ = printable(signal.text("no_cuda_ipc"), 300);
  agree(signal.flag("plain_tcp"));
}

void Handshake::agree(bool onlyTcpFound) {
  KVFERRY_CHECK(!agreed_);
  plainTcp_ = !terms_.sameHost && (onlyTcpFound || !own_.rdma || !peer_.rdma);
  if (plainTcp_ && own_.withoutTcp)
    detail::fail(
        ErrorCode::LinkRefused,
        "UCX has neither shared memory nor RDMA between the two (for TCP, a peer of 0.1.0 needs --trusted-links tcp)");
  agreed_.store(true, std::memory_order_release);
  wakeLanes();
}

void Handshake::laneHeard() {
  SessionLock const lock(mutex_);
  KVFERRY_CHECK(end() == Channel::End::Receiving && heard_ < lanes());
  if (++heard_ == lanes()) sendSignal(ChannelSignal("heard"));
}

void Handshake::laneProbed(EndpointTransports const& transports) {
  SessionLock const lock(mutex_);
  KVFERRY_CHECK(end() == Channel::End::Sending && transports_.size() < lanes());
  transports_.push_back(transports);
  finishIfProbed();
}

void Handshake::finishIfProbed() {
  if (transports_.size() < lanes() || awaited_ != Awaited::Working) return;
  rdmaReads_ = std::ranges::all_of(transports_, &EndpointTransports::rdmaReads);
  Link const link = chooseLink();
  auto reason = whyNotFaster(link);
  ChannelSignal ready("ready");
  // Version 1 of the signals has no name for an unknown link, so it travels as the slowest one with a flag.
  if (link == Link::None) ready.setNumber("link_unknown", 1);
  ready.setText("link", std::string(toString(link == Link::None ? Link::Tcp : link)));
  sendSignal(ready.setText("reason", reason).setNumber("rdma_reads", rdmaReads_));
  becomeReady(link, std::move(reason));
}

void Handshake::onReady(ChannelSignal const& signal) {
  if (heard_ < lanes()) refuseOutOfTurn(signal);
  rdmaReads_ = signal.flag("rdma_reads");
  for (Link const link : {Link::CudaIpc, Link::SharedMemory, Link::Rdma, Link::Tcp}) {
    if (signal.text("link") != toString(link)) continue;
    return becomeReady(signal.flag("link_unknown") ? Link::None : link, printable(signal.text("reason"), 400));
  }
  detail::fail(ErrorCode::Protocol, "the peer names the unknown link '{}'", printable(signal.text("link"), 20));
}

void Handshake::becomeReady(Link link, std::string reason) {
  bool const gains = link == Link::CudaIpc || (rdmaReads_ && own_.gpuDirectRdma);
  reportReady({.link = link,
               .gpuSlots = gains && own_.cuda && peer_.cuda,
               .reason = std::move(reason),
               .sameHost = terms_.sameHost});
}

/// The slowest of the lanes' links, or None if that of any is unknown.
Link Handshake::chooseLink() const {
  if (std::ranges::count(transports_, Link::None, &EndpointTransports::messages) > 0) return Link::None;
  if (own_.cuda && peer_.cuda && whyNoCudaIpc_.empty() &&
      std::ranges::all_of(transports_, &EndpointTransports::cudaIpc))
    return Link::CudaIpc;
  if (terms_.sameHost) return Link::SharedMemory;
  auto const usesRdma = [](EndpointTransports const& transports) {
    return transports.rdmaReads || transports.messages == Link::Rdma;
  };
  return std::ranges::all_of(transports_, usesRdma) ? Link::Rdma : Link::Tcp;
}

std::string Handshake::whyNotFaster(Link link) const {
  auto const which = [](bool sending, bool receiving) {
    return sending && receiving ? "both ends" : sending ? "the sending end" : "the receiving end";
  };
  if (link == Link::None)
    return fmt::format("the link is unknown: UCX {} describes it in a way that kvferry does not recognise",
                       own_.version);
  if (own_.devicesUnknown || peer_.devicesUnknown) {
    return fmt::format("UCX's devices are unknown at {}: it lists them in a way that kvferry does not recognise",
                       which(own_.devicesUnknown, peer_.devicesUnknown));
  }
  if (link == Link::Tcp) {
    if (own_.tcpOnly || peer_.tcpOnly)
      return fmt::format("TCP was asked for at {}", which(own_.tcpOnly, peer_.tcpOnly));
    return fmt::format("{}, and {}",
                       own_.sharedMemory && peer_.sharedMemory ? "the peer is on another host, container or user"
                                                               : "UCX's shared memory is off",
                       own_.rdma && peer_.rdma
                           ? std::string("UCX found no RDMA route between the two")
                           : fmt::format("UCX has no RDMA device at {}", which(!own_.rdma, !peer_.rdma)));
  }
  if (link == Link::Rdma && !rdmaReads_) return "UCX cannot use RDMA reads here, so it copies every chunk";
  if (link == Link::CudaIpc || !own_.gpu || !peer_.gpu) return {};
  if (!own_.cuda || !peer_.cuda) return fmt::format("UCX has no CUDA support at {}", which(!own_.cuda, !peer_.cuda));
  if (!whyNoCudaIpc_.empty()) return "CUDA IPC does not work between the two GPUs: " + whyNoCudaIpc_;
  if (link == Link::SharedMemory) return "UCX cannot use CUDA IPC between the two, which needs two processes";
  if (own_.gpuDirectRdma && peer_.gpuDirectRdma) return {};
  return fmt::format("there is no GPUDirect RDMA at {}", which(!own_.gpuDirectRdma, !peer_.gpuDirectRdma));
}

void Handshake::laneReleased() {
  SessionLock const lock(mutex_);
  if (++released_ == lanes()) marker_.reset();
}

}  // namespace kvferry::detail::transport::ucx
