#include "ucx/context.hpp"

#include <uct/api/uct.h>

#include <algorithm>
#include <span>
#include <sstream>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail {
namespace ucx {
namespace {

/// No call lists a context's resources. They are printed as "#  resource 0  :  md 0  dev 0  flags -- tcp/lo".
std::vector<std::string> devicesOf(ucp_context_h context) {
  std::vector<std::string> devices;
  std::istringstream lines(printed([&](std::FILE* stream) { ucp_context_print_info(context, stream); }));
  for (std::string line; std::getline(lines, line);) {
    if (line.find(" resource ") != std::string::npos) devices.push_back(line.substr(line.rfind(' ') + 1));
  }
  return devices;
}

bool registersGpuMemory(uct_component_h component, char const* domainName) {
  uct_md_config_t* config = nullptr;
  if (uct_md_config_read(component, nullptr, nullptr, &config) != UCS_OK) return false;
  Owner<void, uct_config_release> const configOwner(config);
  uct_md_h domain = nullptr;
  if (uct_md_open(component, domainName, config, &domain) != UCS_OK) return false;
  Owner<uct_md, uct_md_close> const domainOwner(domain);
  uct_md_attr_t attributes{};
  return uct_md_query(domain, &attributes) == UCS_OK &&
         (attributes.cap.reg_mem_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA)) != 0;
}

bool isGpuDirectRdma(uct_component_h component) {
  uct_component_attr_t attributes{};
  attributes.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME | UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT;
  if (uct_component_query(component, &attributes) != UCS_OK || std::string_view(attributes.name) != "ib") return false;
  std::vector<uct_md_resource_desc_t> domains(attributes.md_resource_count);
  attributes.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES;
  attributes.md_resources = domains.data();
  if (uct_component_query(component, &attributes) != UCS_OK) return false;
  return std::ranges::any_of(domains,
                             [&](auto const& domain) { return registersGpuMemory(component, domain.md_name); });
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
  devices_ = devicesOf(context);
}

Context::~Context() {
  for (auto* const registration : registrations_) ucp_mem_unmap(get(), registration);
}

bool Context::has(std::string_view transport) const {
  return std::ranges::any_of(devices_, [&](std::string const& device) {
    return std::string_view(device).substr(0, device.find('/')) == transport;
  });
}

bool Context::hasGpuDirectRdma() const {
  if (!hasCuda() || std::ranges::none_of(devices_, isRdma)) return false;
  uct_component_h* components = nullptr;
  unsigned count = 0;
  if (uct_query_components(&components, &count) != UCS_OK) return false;
  Owner<uct_component_h, uct_release_component_list> const owner(components);
  return std::ranges::any_of(std::span(components, count), isGpuDirectRdma);
}

ucp_mem_h Context::enrol(std::byte* data, Bytes size, Memory memory) {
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
  return registrations_.emplace_back(registration);
}

}  // namespace ucx

UcxDescription describeUcx() {
  ucx::Context const context({});
  return {.version = ucp_get_version_string(),
          .devices = context.devices(),
          .cuda = context.hasCuda(),
          .gpuDirectRdma = context.hasGpuDirectRdma()};
}

}  // namespace kvferry::detail
