#include "ucx/devices.hpp"

#include <fmt/ranges.h>
#include <net/if.h>
#include <netinet/in.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <vector>

#include "control/socket_address.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/system.hpp"
#include "kvferry/detail/text.hpp"
#include "ucx/library.hpp"

namespace kvferry::detail {
namespace transport::ucx {

namespace fs = std::filesystem;

namespace {

std::string canonical(std::string const& host) {
  if (auto const numeric = numericAddress({host.substr(0, host.find('%'))})) return addressOf(*numeric).host;
  fail(ErrorCode::InvalidArgument, "the listen address '{}' is not a numeric IPv4 or IPv6 address", printable(host));
}

std::string interfaceWith(std::string const& address) {
  if (auto const label = interfaceOf(address)) return label->substr(0, label->find(':'));
  fail(ErrorCode::InvalidArgument, "no network interface has the listen address {}", address);
}

std::vector<std::string> everyInterface() {
  Owner<struct if_nameindex, if_freenameindex> const first(if_nameindex());
  if (!first) failSystem("cannot list the network interfaces");
  std::vector<std::string> names;
  for (auto const* entry = first.get(); entry->if_index != 0; ++entry) names.emplace_back(entry->if_name);
  return names;
}

/// A container sees every device of its host in sysfs, and only its own in /dev.
bool canOpen(fs::path const& root, fs::path const& device) {
  std::error_code absent;
  for (auto const& verbs : fs::directory_iterator(device / "device" / "infiniband_verbs", absent)) {
    if (access((root / "dev/infiniband" / verbs.path().filename()).c_str(), R_OK | W_OK) == 0) return true;
  }
  return static_cast<bool>(absent);  // A software device has no such folder.
}

std::string firstLine(fs::path const& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

struct NamedDevices {
  std::vector<std::string> interfaces;
  std::vector<std::string> ports;
};

NamedDevices parseDataInterface(std::string const& names, std::vector<RdmaPort> const& ports) {
  NamedDevices named;
  for (auto const entry : split(names, ',')) {
    std::string const name(entry);
    auto const port = std::ranges::find(ports, name, &RdmaPort::name);
    if (port == ports.end() && if_nametoindex(name.c_str()) == 0) {
      fail(ErrorCode::InvalidArgument, "the data interface '{}' does not exist", printable(name));
    }
    if (port != ports.end() && port->efa) {
      fail(ErrorCode::InvalidArgument, "the data interface '{}' is an EFA device, which kvferry cannot use", name);
    }
    (port == ports.end() ? named.interfaces : named.ports).push_back(name);
  }
  return named;
}

/// Whether a value of UCX_NET_DEVICES lets UCX use an interface or a port.
bool permits(std::string_view userDevices, std::string const& device) {
  bool const excludes = userDevices.starts_with('^');
  auto const list = fmt::format(",{},", userDevices.substr(excludes ? 1 : 0));
  auto const lists = [&](std::string const& name) { return list.find("," + name + ",") != std::string::npos; };
  return (lists("all") || lists(device) || lists(device.substr(0, device.find(':')))) != excludes;
}

std::vector<std::string> defaultPorts(Surroundings const& surroundings) {
  char const* const user = surroundings.userDevices;
  std::vector<std::string> allowed;
  std::vector<std::string> usable;
  for (auto const& port : surroundings.ports) {
    if (port.efa || (user != nullptr && !permits(user, port.name))) continue;
    allowed.push_back(port.name);
    if (port.usable) usable.push_back(port.name);
  }
  return user == nullptr && surroundings.nearGpu && usable.size() > 1 ? surroundings.nearGpu(usable) : allowed;
}

std::string listOf(std::vector<std::string> interfaces, std::vector<std::string> const& ports) {
  interfaces.insert(interfaces.end(), ports.begin(), ports.end());
  return interfaces.empty() ? "none" : fmt::format("{}", fmt::join(interfaces, ","));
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

NetDevices netDevices(UcxOptions const& options, Surroundings const& surroundings) {
  auto [interfaces, ports] = parseDataInterface(options.dataInterface, surroundings.ports);
  if (ports.empty()) ports = defaultPorts(surroundings);
  if (options.withoutTcp) return {.names = listOf({}, ports)};

  auto const address = canonical(options.listenHost);
  bool const wildcard = address == "0.0.0.0" || address == "::";
  NetDevices devices;
  // Peers on loopback share this machine, and so can both use IPv4 whatever each listens on.
  if (address.find(':') != std::string::npos && !wildcard && address != "::1") devices.families = "inet6,inet";
  if (options.dataInterface.empty()) {
    interfaces = wildcard ? everyInterface() : std::vector{interfaceWith(address)};
    if (char const* const user = surroundings.userDevices) {
      if (std::ranges::none_of(surroundings.ports, &RdmaPort::efa)) return devices;
      interfaces = everyInterface();
      std::erase_if(interfaces, [&](std::string const& name) { return !permits(user, name); });
    } else if (wildcard && ports.size() == surroundings.ports.size()) {
      return devices;
    }
  }
  devices.names = listOf(std::move(interfaces), ports);
  return devices;
}

}  // namespace transport::ucx

std::vector<RdmaPort> findRdmaPorts(std::string const& root) {
  using namespace transport::ucx;
  std::vector<RdmaPort> ports;
  std::error_code absent;
  for (auto const& device : fs::directory_iterator(root + "/sys/class/infiniband", absent)) {
    bool const efa = fs::read_symlink(device.path() / "device" / "driver", absent).filename() == "efa";
    for (auto const& folder : fs::directory_iterator(device.path() / "ports", absent)) {
      auto const state = firstLine(folder.path() / "state");  // "4: ACTIVE"
      auto& port =
          ports.emplace_back(RdmaPort{device.path().filename().string() + ":" + folder.path().filename().string(),
                                      state.substr(state.find(' ') + 1), firstLine(folder.path() / "link_layer"),
                                      firstLine(folder.path() / "rate"), efa});
      port.usable = port.active() && canOpen(root, device);
    }
  }
  std::ranges::sort(ports, {}, &RdmaPort::name);
  return ports;
}

}  // namespace kvferry::detail
