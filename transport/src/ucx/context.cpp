#include "ucx/context.hpp"

#include <algorithm>
#include <cstring>
#include <sstream>

#include "kvferry/detail/allocation.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"

namespace kvferry::detail {
namespace ucx {
namespace {

constexpr Bytes kTrialBytes = 2_MiB;

/// A bit for each memory domain that holds the registration. A packed key starts with them, on the wire of every
/// release.
std::uint64_t domainsOf(ucp_context_h context, ucp_mem_h registration) {
  ErrorTrap const trap;
  void* key = nullptr;
  std::size_t size = 0;
  trap.check(ucp_rkey_pack(context, registration, &key, &size), "pack a key");
  Owner<void, ucp_rkey_buffer_release> const owner(key);
  std::uint64_t domains = 0;
  if (size >= sizeof domains) std::memcpy(&domains, key, sizeof domains);
  return domains;
}

}  // namespace

bool isRdma(std::string_view transport) {
  return transport.starts_with("rc") || transport.starts_with("dc") || transport.starts_with("ud") ||
         transport.starts_with("srd");
}

Context::Context(UcxSettings const& settings) {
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
  listDevices();
}

// No call lists a context's resources. They are printed as "#  resource 0  :  md 0  dev 0  flags -- tcp/lo".
void Context::listDevices() {
  std::istringstream lines(printed([&](std::FILE* stream) { ucp_context_print_info(get(), stream); }));
  for (std::string line; std::getline(lines, line);) {
    if (line.find(" resource ") == std::string::npos) continue;
    if (!isRdma(devices_.emplace_back(line.substr(line.rfind(' ') + 1)))) continue;
    unsigned domain = 0;
    std::istringstream field(line.substr(line.find(" md ") + 4));
    if (field >> domain && domain < 64) rdmaDomains_ |= std::uint64_t{1} << domain;
  }
}

Context::~Context() {
  for (auto* const registration : registrations_) ucp_mem_unmap(get(), registration);
}

bool Context::has(std::string_view transport) const {
  return std::ranges::any_of(devices_, [&](std::string const& device) {
    return std::string_view(device).substr(0, device.find('/')) == transport;
  });
}

// Only a trial tells. A device's own attributes leave out dma-buf, which also takes the GPU's driver and UCX's build.
bool Context::canRegisterForRdma(Memory memory) {
  if (!hasRdma() || (memory.isCuda() && !hasCuda())) return false;
  try {
    cuda::DeviceScope const device(memory);
    auto const trial = Allocation::plain(memory, kTrialBytes);
    auto const unmap = [this](ucp_mem_h registration) { ucp_mem_unmap(get(), registration); };
    std::unique_ptr<ucp_mem, decltype(unmap)> const registration(map(trial->data(), kTrialBytes, memory), unmap);
    return (domainsOf(get(), registration.get()) & rdmaDomains_) != 0;
  } catch (Error const& error) {
    log(LogLevel::Warning, "RDMA devices cannot use memory on {}: {}", memory.toString(), error.what());
    return false;
  }
}

ucp_mem_h Context::registerBuffer(std::byte* data, Bytes size, Memory memory) {
  return registrations_.emplace_back(map(data, size, memory));
}

ucp_mem_h Context::map(std::byte* data, Bytes size, Memory memory) {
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

}  // namespace ucx

UcxDescription describeUcx() {
  ucx::Context context({});
  return {.version = ucp_get_version_string(),
          .devices = context.devices(),
          .cuda = context.hasCuda(),
          .gpuDirectRdma = context.hasCuda() && cuda::deviceCount() > 0 && context.canRegisterForRdma(Memory::cuda(0))};
}

}  // namespace kvferry::detail
