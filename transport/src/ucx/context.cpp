#include "ucx/context.hpp"

#include <algorithm>

#include "kvferry/detail/allocation.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/host_network.hpp"
#include "kvferry/detail/log.hpp"

namespace kvferry::detail {
namespace transport::ucx {

constexpr Bytes kTrialBytes = 2_MiB;

UcpContext::UcpContext(UcxSettings const& settings) {
  prepareLibrary();
  ErrorTrap const trap;
  ucp_config_t* config = nullptr;
  trap.check(ucp_config_read(nullptr, nullptr, &config), "read its UCX_* variables", ErrorCode::InvalidArgument);
  Owner<ucp_config_t, ucp_config_release> const configOwner(config);
  applyUcxSettings(settings, config);

  ucp_params_t parameters{};
  parameters.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED;
  parameters.features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
  parameters.mt_workers_shared = 1;
  ucp_context_h context = nullptr;
  trap.check(ucp_init(&parameters, config, &context), "start");
  context_.reset(context);
  resources_ = resourcesOf(context);
}

UcpContext::~UcpContext() {
  for (auto* const registration : registrations_) ucp_mem_unmap(get(), registration);
}

bool UcpContext::has(std::string_view transport) const {
  return std::ranges::any_of(devices(), [&](std::string const& device) {
    return std::string_view(device).substr(0, device.find('/')) == transport;
  });
}

// Found by trying, because a device's attributes leave out dma-buf, which also depends on the driver and UCX's build.
bool UcpContext::canRegisterForRdma(Memory memory) {
  if (!hasRdma() || (memory.isCuda() && !hasCuda())) return false;
  try {
    cuda::DeviceScope const device(memory);
    auto const trial = Allocation::plain(memory, kTrialBytes);
    auto const unmap = [this](ucp_mem_h registration) { ucp_mem_unmap(get(), registration); };
    std::unique_ptr<ucp_mem, decltype(unmap)> const registration(map(trial->data(), kTrialBytes, memory), unmap);
    return (domainsOf(get(), registration.get()) & resources_.rdmaDomains) != 0;
  } catch (Error const& error) {
    log(LogLevel::Warning, "RDMA devices cannot use memory on {}: {}", memory.toString(), error.what());
    return false;
  }
}

ucp_mem_h UcpContext::registerBuffer(std::byte* data, Bytes size, Memory memory) {
  auto* const registration = registrations_.emplace_back(map(data, size, memory));
  if (hasRdma()) makeKeys(get(), registration);
  return registration;
}

ucp_mem_h UcpContext::map(std::byte* data, Bytes size, Memory memory) {
  ucp_mem_map_params_t parameters{};
  parameters.field_mask =
      UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
  parameters.address = data;
  parameters.length = size;
  parameters.memory_type = memoryType(memory);
  ErrorTrap const trap;
  ucp_mem_h registration = nullptr;
  trap.check(ucp_mem_map(get(), &parameters, &registration),
             fmt::format("register a slot of {} on {}", formatBytes(size), memory.toString()));
  return registration;
}

}  // namespace transport::ucx

UcxDescription describeUcx() {
  transport::ucx::UcpContext context({});
  return {.version = ucp_get_version_string(),
          .devices = context.devices(),
          .cuda = context.hasCuda(),
          .gpuDirectRdma = context.hasCuda() && cuda::deviceCount() > 0 && context.canRegisterForRdma(Memory::cuda(0))};
}

}  // namespace kvferry::detail
