#include "bench/ucx_link.hpp"

#include <cstdlib>
#include <thread>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/ucx_settings.hpp"

namespace kvferry::benchmarks {
namespace {

constexpr std::ptrdiff_t kMostInFlight = 256;
constexpr Duration kStallLimit = std::chrono::minutes(2);
constexpr ucp_tag_t kSignalBit = ucp_tag_t{1} << 32U;
constexpr ucp_tag_t kWholeTag = ~ucp_tag_t{0};

void check(ucs_status_t status, std::string_view action) {
  if (status != UCS_OK) detail::fail(ErrorCode::System, "UCX cannot {}: {}", action, ucs_status_string(status));
}

ucs_memory_type_t typeOf(Memory memory) { return memory.isCuda() ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST; }

ucp_context_h createContext(BenchmarkRank const& self, bool tcpOnly) {
  auto settings = detail::ucxSettings(self.memory, {.tcpOnly = tcpOnly,
                                                    .hostCache = !self.memory.isCuda(),
                                                    .listenHost = self.listenHost,
                                                    .dataInterface = self.transceiver.dataInterface});
  // kvferry turns this off for safety, but gets and large sends are faster with it.
  if (std::getenv("UCX_TCP_PUT_ENABLE") == nullptr) settings.emplace_back("TCP_PUT_ENABLE", "y");

  ucp_config_t* config = nullptr;
  check(ucp_config_read(nullptr, nullptr, &config), "read its settings");
  std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> const owner(config, ucp_config_release);
  detail::applyUcxSettings(settings, config);

  ucp_params_t const parameters{.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA | UCP_FEATURE_TAG};
  ucp_context_h context = nullptr;
  check(ucp_init(&parameters, config, &context), "start");
  return context;
}

}  // namespace

UcxLink::UcxLink(BenchmarkRank const& self, bool tcpOnly) : world_(self.world), endpoints_(world_.size()) {
  context_.reset(createContext(self, tcpOnly));
  ucp_worker_params_t const parameters{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                       .thread_mode = UCS_THREAD_MODE_SINGLE};
  ucp_worker_h worker = nullptr;
  check(ucp_worker_create(context_.get(), &parameters, &worker), "create a worker");
  worker_.reset(worker);

  ucp_worker_attr_t attributes{.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
  check(ucp_worker_query(worker, &attributes), "tell a worker's address");
  std::string const address(reinterpret_cast<char const*>(attributes.address), attributes.address_length);
  ucp_worker_release_address(worker, attributes.address);
  addresses_ = world_.allGather(address);
}

UcxLink::~UcxLink() {
  // The worker may still call back as it goes, so the counters must outlive it.
  keys_.clear();
  worker_.reset();
}

bool UcxLink::movesGpuMemory() const {
  ucp_context_attr_t attributes{.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
  check(ucp_context_query(context_.get(), &attributes), "tell its memory types");
  return (attributes.memory_types >> UCS_MEMORY_TYPE_CUDA & 1U) != 0;
}

UcxLink::RegisteredBuffer UcxLink::registerMemory(detail::Allocation const& allocation) {
  ucp_mem_map_params_t parameters{};
  parameters.field_mask =
      UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
  parameters.address = allocation.data();
  parameters.length = std::max<Bytes>(allocation.size(), 1);
  parameters.memory_type = typeOf(allocation.memory());
  ucp_mem_h registration = nullptr;
  check(ucp_mem_map(context_.get(), &parameters, &registration), "register memory");
  registrations_.emplace_back(registration, [context = context_.get()](ucp_mem_h h) { ucp_mem_unmap(context, h); });
  return {allocation.data(), allocation.size(), allocation.memory(), registration};
}

std::string UcxLink::packKey(RegisteredBuffer const& buffer) {
  void* bytes = nullptr;
  std::size_t size = 0;
  check(ucp_rkey_pack(context_.get(), buffer.registration, &bytes, &size), "pack a remote key");
  std::unique_ptr<void, void (*)(void*)> const owner(bytes, ucp_rkey_buffer_release);
  return {static_cast<char const*>(bytes), size};
}

ucp_rkey_h UcxLink::unpackKey(unsigned peer, std::string const& packed) {
  ucp_rkey_h key = nullptr;
  check(ucp_ep_rkey_unpack(endpoint(peer), packed.data(), &key), "unpack a remote key");
  return keys_.emplace_back(key, ucp_rkey_destroy).get();
}

void UcxLink::get(unsigned peer, RegisteredBuffer const& destination, std::uint64_t remoteAddress, ucp_rkey_h key) {
  if (pending_ >= kMostInFlight) progressUntil([this] { return pending_ < kMostInFlight; });
  auto const options = parameters(destination);
  track(ucp_get_nbx(endpoint(peer), destination.data, destination.size, remoteAddress, key, &options));
}

void UcxLink::send(unsigned peer, RegisteredBuffer const& buffer) {
  auto const options = parameters(buffer);
  track(ucp_tag_send_nbx(endpoint(peer), buffer.data, buffer.size, world_.rank(), &options));
}

void UcxLink::receive(unsigned peer, RegisteredBuffer const& buffer) {
  auto options = parameters(buffer);
  options.cb.recv = [](void* request, ucs_status_t status, ucp_tag_recv_info_t const* /*info*/, void* link) {
    static_cast<UcxLink*>(link)->complete(request, status);
  };
  track(ucp_tag_recv_nbx(worker_.get(), buffer.data, buffer.size, peer, kWholeTag, &options));
}

void UcxLink::signal(unsigned peer) {
  auto const options = parameters({});
  track(ucp_tag_send_nbx(endpoint(peer), nullptr, 0, kSignalBit | world_.rank(), &options));
}

void UcxLink::awaitSignal(unsigned peer) {
  ucp_request_param_t const options{};
  auto* const request = ucp_tag_recv_nbx(worker_.get(), nullptr, 0, kSignalBit | peer, kWholeTag, &options);
  if (!UCS_PTR_IS_PTR(request)) return check(UCS_PTR_STATUS(request), "receive");
  std::unique_ptr<void, void (*)(void*)> const owner(request, ucp_request_free);
  progressUntil([&] { return ucp_request_check_status(request) != UCS_INPROGRESS; });
  check(ucp_request_check_status(request), "receive");
}

ProcessGroup::Idle UcxLink::idle() {
  return [this] { progress(); };
}

void UcxLink::close() {
  world_.barrier(idle());
  keys_.clear();
  auto const options = parameters({});
  for (auto& each : endpoints_) {
    if (each != nullptr) track(ucp_ep_close_nbx(std::exchange(each, nullptr), &options));
  }
  // A peer that closed first makes this end's close fail, which no longer matters.
  for (auto const deadline = Clock::now() + kStallLimit; pending_ > 0 && Clock::now() < deadline;) progress();
  world_.barrier(idle());
}

ucp_ep_h UcxLink::endpoint(unsigned peer) {
  if (endpoints_[peer] == nullptr) {
    ucp_ep_params_t const options{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                  .address = reinterpret_cast<ucp_address_t const*>(addresses_[peer].data())};
    check(ucp_ep_create(worker_.get(), &options, &endpoints_[peer]), "connect");
  }
  return endpoints_[peer];
}

ucp_request_param_t UcxLink::parameters(RegisteredBuffer const& buffer) {
  ucp_request_param_t options{};
  options.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  options.cb.send = [](void* request, ucs_status_t status, void* link) {
    static_cast<UcxLink*>(link)->complete(request, status);
  };
  options.user_data = this;
  options.memory_type = typeOf(buffer.memory);
#if UCP_API_VERSION >= UCP_VERSION(1, 14)
  if (buffer.registration != nullptr) {
    options.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
    options.memh = buffer.registration;
  }
#endif
  return options;
}

void UcxLink::track(ucs_status_ptr_t request) {
  if (UCS_PTR_IS_ERR(request)) failure_ = UCS_PTR_STATUS(request);
  if (UCS_PTR_IS_PTR(request)) ++pending_;
}

void UcxLink::complete(void* request, ucs_status_t status) {
  if (status != UCS_OK) failure_ = status;
  --pending_;
  ucp_request_free(request);
}

void UcxLink::progressUntil(std::function<bool()> const& done) {
  for (auto const deadline = Clock::now() + kStallLimit; failure_ == UCS_OK && !done(); progress()) {
    if (Clock::now() > deadline) failure_ = UCS_ERR_TIMED_OUT;
  }
  check(failure_, "move the data");
}

void UcxLink::progress() {
  // There may be more ranks than cores.
  if (ucp_worker_progress(worker_.get()) == 0) std::this_thread::yield();
}

}  // namespace kvferry::benchmarks
