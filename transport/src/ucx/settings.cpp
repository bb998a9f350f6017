#include "ucx/settings.hpp"

#include <algorithm>
#include <cstdlib>
#include <optional>

#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"
#include "ucx/devices.hpp"
#include "ucx/topology.hpp"
#include "ucx/workarounds.hpp"

namespace kvferry::detail {
namespace transport::ucx {
namespace {

// Whole pages of payload, and a little more for headers.
constexpr Bytes kGpuTcpSegment = 257_KiB;
constexpr Bytes kHostTcpSegment = 513_KiB;
constexpr Bytes kSharedMemorySegment = 61_KiB;

char const* userValue(std::string const& name) {
  // UCX lets one transport's variable override that of its family.
  if (name.starts_with("MM_")) {
    if (char const* const value = std::getenv(("UCX_POSIX_" + name.substr(3)).c_str())) return value;
  }
  return std::getenv(("UCX_" + name).c_str());
}

std::optional<Bytes> userSize(std::string const& name) {
  char const* const value = userValue(name);
  if (value == nullptr) return std::nullopt;
  std::string text = value;
  // To UCX, "KB" is 1024 bytes too.
  if (text.ends_with('b') || text.ends_with('B')) text.pop_back();
  try {
    return parseBytes(text);
  } catch (Error const&) {
    fail(ErrorCode::InvalidArgument, "UCX_{}='{}' is not a size", name, printable(value));
  }
}

void addPlacement(UcxSettings& settings, Memory gpu, UcxOptions const& options) {
  if (options.tcpOnly) {
    settings.emplace_back("TLS", gpu.isCuda() ? "tcp,cuda_copy" : "tcp");
  } else {
    // DC has UCX make a slot's keys when it is first sent, without the lock that lanes would need.
    addDefault(settings, "TLS", gpu.isCuda() ? "^sysv,dc_mlx5" : "^sysv,dc_mlx5,cuda_copy,cuda_ipc,gdr_copy");
  }
  Surroundings surroundings{.ports = findRdmaPorts(), .userDevices = userValue("NET_DEVICES")};
  if (gpu.isCuda() && !options.tcpOnly) {
    surroundings.nearGpu = [gpu](std::vector<std::string> const& ports) {
      return PciTopology::ofThisMachine().nearest(ports, cuda::deviceInfo(gpu).pciBusId);
    };
  }
  auto const devices = netDevices(options, surroundings);
  if (!devices.names.empty()) settings.emplace_back("NET_DEVICES", devices.names);
  if (options.withoutTcp) return;
  if (!devices.families.empty()) addDefault(settings, "TCP_AF_PRIO", devices.families);
  if (options.dataPorts.empty()) return;
  auto const ports = PortRange::parse(options.dataPorts);
  settings.emplace_back("TCP_PORT_RANGE", fmt::format("{}-{}", ports.first, ports.last));
}

}  // namespace

Segments segments(UcxOptions const& options) {
  Bytes const usual = options.hostCache ? kHostTcpSegment : kGpuTcpSegment;
  auto const send = userSize("TCP_TX_SEG_SIZE");
  auto const receive = userSize("TCP_RX_SEG_SIZE").value_or(std::max(send.value_or(0), usual));
  return {
      .tcpSend = send.value_or(std::min(receive, usual)),
      .tcpReceive = receive,
      .sharedMemory = std::min(userSize("MM_SEG_SIZE").value_or(kSharedMemorySegment), kLargestSharedMemorySegment)};
}

void addDefault(UcxSettings& settings, std::string const& name, std::string value) {
  if (userValue(name) == nullptr) settings.emplace_back(name, std::move(value));
}

}  // namespace transport::ucx

namespace ucx = transport::ucx;

UcxSettings ucxSettings(Memory gpu, UcxOptions const& options) {
  auto const sizes = ucx::segments(options);
  UcxSettings defaults{
      {"WARN_INVALID_CONFIG", "n"},  // Our lists name transports and devices that may be absent.
      {"TCP_TX_SEG_SIZE", std::to_string(sizes.tcpSend)},
      {"TCP_RX_SEG_SIZE", std::to_string(sizes.tcpReceive)},
      {"TCP_TX_BUFS_GROW", "2"},
      {"TCP_RX_BUFS_GROW", "2"},
      {"TCP_PUT_ENABLE", "n"},
      {"TCP_CONN_NB", "y"},  // Otherwise a filtered port stalls the whole lane in connect().
      {"MM_ERROR_HANDLING", "y"},
      {"MM_SEG_SIZE", std::to_string(sizes.sharedMemory)},
      {"MM_FIFO_SIZE", "16"},
      {"MM_RX_BUFS_GROW", "20"},
  };
  if (gpu.isCuda()) {
    defaults.emplace_back("CUDA_IPC_ENABLE_GET_ZCOPY", "on");
    defaults.emplace_back("RNDV_PIPELINE_ERROR_HANDLING", "y");
    // What a direct NIC has written to a GPU is not ordered before a kernel that the CPU launches afterwards.
    defaults.emplace_back("IB_DIRECT_NIC", "n");
  }

  UcxSettings settings;
  for (auto const& [name, value] : defaults) ucx::addDefault(settings, name, value);
  ucx::addPlacement(settings, gpu, options);
  return settings;
}

void applyUcxSettings(UcxSettings const& settings, ucp_config* config) {
  ucx::prepareLibrary();
  for (auto entry = settings.begin(); entry != settings.end(); ++entry) {
    auto const& [name, value] = *entry;
    if (std::any_of(entry + 1, settings.end(), [&](auto const& later) { return later.first == entry->first; }))
      continue;
    ucx::ErrorTrap const trap;
    if (ucx::modifyConfig(config, name, value)) continue;
    // Tuning may be unknown to a release, but the limits on where UCX listens must hold.
    if (name == "TLS" || name == "NET_DEVICES" || name == "TCP_PORT_RANGE") {
      trap.check(UCS_ERR_INVALID_PARAM, fmt::format("set {}={}", name, printable(value)), ErrorCode::InvalidArgument);
    }
    log(LogLevel::Debug, "UCX {} does not take {}={}", ucp_get_version_string(), name, value);
  }
}

}  // namespace kvferry::detail
