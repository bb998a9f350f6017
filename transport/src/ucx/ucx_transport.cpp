#include "ucx/ucx_transport.hpp"

#include <algorithm>
#include <deque>
#include <thread>

#include "kvferry/detail/allocation.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"
#include "kvferry/detail/sharing.hpp"
#include "ucx/devices.hpp"
#include "ucx/endpoint.hpp"

namespace kvferry::detail {
namespace transport::ucx {
namespace {

/// Below 16 KiB, copying costs less than the round trip of an RDMA read. But a link that is named RDMA, and may be
/// trusted as that, must not carry its small chunks over something else.
bool gainsFromRendezvous(EndpointTransports const& transports, Bytes bytes) {
  return transports.rdmaReads && (bytes >= 16_KiB || transports.messages != Link::Rdma);
}

constexpr auto kLongestAbandon = std::chrono::seconds(1);

class UcxChannel final : public Channel {
 public:
  UcxChannel(std::shared_ptr<Handshake> handshake, std::vector<std::shared_ptr<LaneEndpoint>> endpoints, Memory gpu)
      : handshake_(std::move(handshake)), endpoints_(std::move(endpoints)), gpu_(gpu) {}
  ~UcxChannel() override { handshake_->close(); }

  void onSignal(std::string const& bytes) override { handshake_->onSignal(bytes); }
  void close() override { handshake_->close(); }

  void send(unsigned lane, std::uint64_t tag, WireBuffer const& buffer, Bytes bytes, WireCompletion& done) override {
    cuda::DeviceScope const device(gpu_);
    endpointOf(End::Sending, lane).post(tag, buffer, bytes, done);
  }

  void receive(unsigned lane, std::uint64_t tag, WireBuffer const& buffer, WireCompletion& done) override {
    endpointOf(End::Receiving, lane).post(tag, buffer, buffer.capacity, done);
  }

 private:
  LaneEndpoint& endpointOf(End end, unsigned lane) const {
    handshake_->checkUse(end, lane);
    return *endpoints_[lane];
  }

  std::shared_ptr<Handshake> const handshake_;
  std::vector<std::shared_ptr<LaneEndpoint>> const endpoints_;
  Memory const gpu_;
};

/// Two contexts divide UCX's devices, so that a same-host channel's workers open no port and no RDMA queue.
UcxSettings settingsWithout(std::string const& devices, Memory gpu, UcxOptions const& options) {
  auto settings = ucxSettings(gpu, options);
  // The receiver reads, so that no peer writes to a slot.
  addDefault(settings, "RNDV_SCHEME", "get_zcopy");
  settings.emplace_back(devices, "none");
  return settings;
}

std::unique_ptr<UcpContext> networkContext(Memory gpu, UcxOptions const& options) {
  auto context = std::make_unique<UcpContext>(settingsWithout("SHM_DEVICES", gpu, options));
  if (!options.withoutTcp && !context->devices().empty() && !context->has("tcp") && !context->hasRdma()) {
    fail(ErrorCode::Unsupported,
         "UCX has no TCP or RDMA device for {}: check UCX_TLS, UCX_NET_DEVICES and that it is up",
         printable(options.dataInterface.empty() ? options.listenHost : options.dataInterface));
  }
  return context;
}

/// Over RDMA, UCX sends its handshake on the connection that it adds for keep-alives, and a build with assertions
/// aborts if the endpoint ends before that has gone out. Only the answering side needs them, to clear away closed
/// channels.
std::unique_ptr<UcpContext> rdmaDiallingContext(Memory gpu, UcxOptions const& options) {
  auto settings = settingsWithout("SHM_DEVICES", gpu, options);
  settings.emplace_back("KEEPALIVE_INTERVAL", "inf");
  return std::make_unique<UcpContext>(settings);
}

std::unique_ptr<UcpContext> sameHostContext(Memory gpu, UcxOptions const& options) {
  if (options.tcpOnly) return nullptr;
  try {
    auto context = std::make_unique<UcpContext>(settingsWithout("NET_DEVICES", gpu, options));
    if (context->has("posix") || context->has("sysv")) return context;
  } catch (Error const& error) {
    log(LogLevel::Debug, "no shared memory: {}", error.what());
  }
  return nullptr;
}

class UcxTransport final : public Transport {
 public:
  UcxTransport(Options const& common, UcxOptions const& options, RendezvousRule rule)
      : wake_(common.wake), rendezvousRule_(rule) {
    cuda::DeviceScope const device(common.gpu);
    network_ = networkContext(common.gpu, options);
    sameHost_ = sameHostContext(common.gpu, options);
    bool const cuda = common.gpu.isCuda() && !options.tcpOnly && network_->hasCuda();
    own_ = {.version = ucp_get_version_string(),
            .segments = segments(options),
            .tcpOnly = options.tcpOnly,
            .withoutTcp = options.withoutTcp,
            .devicesUnknown = network_->devices().empty(),
            .sharedMemory = sameHost_ != nullptr,
            .rdma = network_->hasRdma(),
            .gpu = common.gpu.isCuda(),
            .cuda = cuda,
            .gpuDirectRdma = cuda && network_->canRegisterForRdma(common.gpu)};
    if (cuda) gpu_ = common.gpu;
    if (own_.rdma) rdmaDialling_ = rdmaDiallingContext(common.gpu, options);
    if (hasCudaIpc()) offerGpuSample();
    std::optional<PortRange> ports;
    if (!options.dataPorts.empty()) ports = PortRange::parse(options.dataPorts);
    if (options.withoutTcp) ports.reset();
    if (ports) ports->requireFree(2 * common.lanes);
    UcxLane::Contexts const contexts{rdmaDialling_ ? *rdmaDialling_ : *network_, *network_, sameHost_.get()};
    for (unsigned i = 0; i < common.lanes; ++i) lanes_.push_back(std::make_unique<UcxLane>(i, contexts, ports));
    own_.address = lanes_.front()->answeringWorker()->address();
  }

  ~UcxTransport() override {
    try {
      cuda::DeviceScope const device(gpu_);
      drainLanes();
      lanes_.clear();
      sameHost_.reset();
      rdmaDialling_.reset();
      network_.reset();
    } catch (Error const& error) {
      log(LogLevel::Warning, "closing UCX without its GPU: {}", error.what());
    }
  }

  Abilities abilities() const override { return {own_.gpuDirectRdma || hasCudaIpc(), own_.sharedMemory, own_.rdma}; }

  WireBuffer registerBuffer(std::byte* data, Bytes size, Memory memory) override {
    if (memory.isCuda() && memory != gpu_)
      fail(ErrorCode::Unsupported, "UCX cannot use slots on {}", memory.toString());
    cuda::DeviceScope const device(gpu_);
    Registration registration;
    if (memory.isCuda() ? own_.gpuDirectRdma : own_.rdma) {
      registration.dialling = rdmaDialling_->registerBuffer(data, size, memory);
      registration.answering = network_->registerBuffer(data, size, memory);
    }
    if (memory.isCuda() && sameHost_) registration.sameHost = sameHost_->registerBuffer(data, size, memory);
    return {data, size, memory, &registrations_.emplace_back(registration)};
  }

  std::shared_ptr<Channel> open(Channel::End end, unsigned lanes, Channel::Events events) override {
    checkLanes(lanes, lanes_.size());
    auto const handshake = std::make_shared<Handshake>(end, lanes, std::move(events), own_, wake_);
    std::vector<std::shared_ptr<LaneEndpoint>> endpoints;
    for (unsigned i = 0; i < lanes; ++i) {
      UcxLane& lane = *lanes_[i];
      endpoints.push_back(end == Channel::End::Sending ? makeSendingEndpoint(handshake, lane, rendezvousRule_)
                                                       : makeReceivingEndpoint(handshake, lane));
      lane.adopt(endpoints.back());
    }
    auto channel = std::make_shared<UcxChannel>(handshake, std::move(endpoints), gpu_);
    handshake->start();
    return channel;
  }

  bool progress(unsigned lane) override {
    cuda::DeviceScope const device(gpu_);
    return lanes_[lane]->progress();
  }

  Sleep prepareSleep(unsigned lane) override {
    cuda::DeviceScope const device(gpu_);
    return lanes_[lane]->prepareSleep();
  }

 private:
  bool hasCudaIpc() const { return own_.cuda && sameHost_ && sameHost_->has("cuda_ipc"); }

  void offerGpuSample() {
    try {
      auto const sample = Allocation::exportable(gpu_, 1);
      Extent const whole{sample->data(), sample->size()};
      gpuSample_ = Export::create(gpu_, {&whole, 1}, "");
      own_.gpuUuid = cuda::deviceInfo(gpu_).uuid;
      own_.gpuSample = gpuSample_->reference();
      own_.ipcGpu = gpu_;
    } catch (Error const& error) {
      log(LogLevel::Debug, "peers cannot try CUDA IPC with {}: {}", gpu_.toString(), error.what());
    }
  }

  /// All lanes together, so that the wait does not grow with their number or that of stalled peers.
  void drainLanes() {
    for (auto const& lane : lanes_) lane->abandon();
    auto const deadline = Clock::now() + kLongestAbandon;
    while (std::ranges::any_of(lanes_, &UcxLane::hasChannels) && Clock::now() < deadline) {
      bool happened = false;
      for (auto const& lane : lanes_) happened |= lane->advance();
      if (!happened) std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }

  std::function<void(unsigned)> const wake_;
  RendezvousRule const rendezvousRule_;
  Capabilities own_;
  Memory gpu_;  ///< The device whose context UCX needs to be current, if any.
  std::unique_ptr<Export> gpuSample_;
  std::unique_ptr<UcpContext> network_;
  std::unique_ptr<UcpContext> rdmaDialling_;  ///< Null without RDMA, where network_ dials too.
  std::unique_ptr<UcpContext> sameHost_;
  std::deque<Registration> registrations_;  ///< Only registerBuffer() touches the deque; lanes read its entries.
  std::vector<std::unique_ptr<UcxLane>> lanes_;
};

}  // namespace

std::unique_ptr<Transport> makeTransport(Transport::Options const& common, UcxOptions const& options,
                                         RendezvousRule rule) {
  checkLanes(common);
  cuda::require(common.gpu);
  return std::make_unique<UcxTransport>(common, options, rule);
}

}  // namespace transport::ucx

std::unique_ptr<Transport> makeUcxTransport(Transport::Options const& options, UcxOptions const& ucxOptions) {
  return transport::ucx::makeTransport(options, ucxOptions, transport::ucx::gainsFromRendezvous);
}

}  // namespace kvferry::detail
