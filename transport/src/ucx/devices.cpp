#include "ucx/devices.hpp"

#include <fmt/ranges.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <sstream>
#include <vector>

#include "control/socket_address.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/system.hpp"
#include "ucx/library.hpp"

namespace kvferry::detail::transport::ucx {
namespace {

namespace fs = std::filesystem;

std::string withoutZone(std::string const& host) { return host.substr(0, host.find('%')); }

/// The address as text, or nothing for a family other than IPv4 and IPv6.
std::string textOf(sockaddr const* address) {
  if (address == nullptr || (address->sa_family != AF_INET && address->sa_family != AF_INET6)) return {};
  SocketAddress copy;
  std::memcpy(&copy.storage, address, address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
  return withoutZone(copy.address().host);
}

std::string canonical(std::string const& host) {
  if (auto const numeric = SocketAddress::numeric({withoutZone(host)})) return numeric->address().host;
  fail(ErrorCode::InvalidArgument, "the listen address '{}' is not a numeric IPv4 or IPv6 address", printable(host));
}

std::string interfaceWith(std::string const& address) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) failSystem("cannot list the network interfaces");
  Owner<ifaddrs, freeifaddrs> const owner(first);
  for (auto const* entry = first; entry != nullptr; entry = entry->ifa_next) {
    bool const inLoopbackRange = (entry->ifa_flags & IFF_LOOPBACK) != 0 && address.starts_with("127.");
    if (!inLoopbackRange && textOf(entry->ifa_addr) != address) continue;
    std::string const label = entry->ifa_name;
    return label.substr(0, label.find(':'));
  }
  fail(ErrorCode::InvalidArgument, "no network interface has the listen address {}", address);
}

/// Such as "mlx5_0:1". EFA devices are left out: they raise no events, so a lane would sleep through their chunks.
std::vector<std::string> rdmaPorts() {
  std::vector<std::string> ports;
  std::error_code absent;
  for (auto const& device : fs::directory_iterator("/sys/class/infiniband", absent)) {
    if (fs::read_symlink(device.path() / "device" / "driver", absent).filename() == "efa") continue;
    for (auto const& port : fs::directory_iterator(device.path() / "ports", absent)) {
      ports.push_back(device.path().filename().string() + ":" + port.path().filename().string());
    }
  }
  return ports;
}

/// Returns those of `names` that are RDMA ports.
std::vector<std::string> checkInterfaces(std::string const& names, std::vector<std::string> const& rdma) {
  std::vector<std::string> chosen;
  std::istringstream list(names);
  for (std::string name; std::getline(list, name, ',');) {
    if (std::find(rdma.begin(), rdma.end(), name) != rdma.end()) {
      chosen.push_back(name);
    } else if (if_nametoindex(name.c_str()) == 0) {
      fail(ErrorCode::InvalidArgument, "the data interface '{}' does not exist", printable(name));
    }
  }
  return chosen;
}

/// On every address, without listening.
bool canBind(unsigned port) {
  if (FileDescriptor const v6{socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0)}) {
    int const off = 0;
    setsockopt(v6.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    sockaddr_in6 const any{.sin6_family = AF_INET6, .sin6_port = htons(port)};
    return bind(v6.get(), reinterpret_cast<sockaddr const*>(&any), sizeof any) == 0;
  }
  FileDescriptor const v4(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in const any{.sin_family = AF_INET, .sin_port = htons(port)};
  return bind(v4.get(), reinterpret_cast<sockaddr const*>(&any), sizeof any) == 0;
}

}  // namespace

PortRange PortRange::parse(std::string const& text) {
  PortRange range;
  bool const parsed = text.size() <= 11 && std::sscanf(text.c_str(), "%u-%u", &range.first, &range.last) == 2;
  if (!parsed || text != fmt::format("{}-{}", range.first, range.last) || range.first == 0 ||
      range.first > range.last || range.last > 65535) {
    fail(ErrorCode::InvalidArgument, "the data ports '{}' are not FIRST-LAST, from 1 to 65535", printable(text));
  }
  return range;
}

void PortRange::requireFree(unsigned count) const {
  unsigned found = 0;
  for (unsigned port = first; port <= last && found < count; ++port) found += canBind(port) ? 1 : 0;
  if (found < count) {
    fail(ErrorCode::System, "the data ports {}-{} have {} free, and UCX needs {} free ones", first, last, found, count);
  }
}

std::string rdmaDevices(std::string const& dataInterface, char const* allowed) {
  auto ports = rdmaPorts();
  if (auto chosen = checkInterfaces(dataInterface, ports); !chosen.empty()) {
    ports = std::move(chosen);
  } else if (allowed != nullptr && std::string_view(allowed) != "all") {
    bool const excludes = allowed[0] == '^';
    auto const list = fmt::format(",{},", allowed + (excludes ? 1 : 0));
    std::erase_if(ports, [&](std::string const& port) {
      auto const lists = [&](std::string const& name) { return list.find("," + name + ",") != std::string::npos; };
      return (lists(port) || lists(port.substr(0, port.find(':')))) == excludes;
    });
  }
  return ports.empty() ? "none" : fmt::format("{}", fmt::join(ports, ","));
}

NetDevices netDevices(UcxOptions const& options) {
  auto const address = canonical(options.listenHost);
  auto const rdma = rdmaPorts();
  bool const wildcard = address == "0.0.0.0" || address == "::";

  NetDevices devices;
  // Peers on loopback share this machine, and so can both use IPv4 whatever each listens on.
  if (address.find(':') != std::string::npos && !wildcard && address != "::1") devices.families = "inet6,inet";
  if (!options.dataInterface.empty()) {
    devices.names = options.dataInterface;
    if (!checkInterfaces(devices.names, rdma).empty()) return devices;
  } else if (wildcard) {
    return devices;
  } else {
    devices.names = interfaceWith(address);
  }
  for (auto const& port : rdma) devices.names += "," + port;
  return devices;
}

}  // namespace kvferry::detail::transport::ucx
