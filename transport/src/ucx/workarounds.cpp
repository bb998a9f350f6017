#include "ucx/workarounds.hpp"

#include <dlfcn.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <ucs/debug/debug.h>
#include <uct/api/uct.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <optional>
#include <sstream>
#include <utility>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::transport::ucx {
namespace {

template <class Handle>
std::string printed(void (*print)(Handle, std::FILE*), Handle handle) {
  char* text = nullptr;
  std::size_t size = 0;
  std::FILE* const stream = open_memstream(&text, &size);
  if (stream == nullptr) failSystem("cannot open a memory stream");
  print(handle, stream);
  std::fclose(stream);
  Owner<char, std::free> const owner(text);
  return {text, size};
}

Link linkOf(std::string_view transport) {
  if (transport == "tcp") return Link::Tcp;
  if (transport == "posix" || transport == "sysv" || transport == "xpmem" || transport == "self")
    return Link::SharedMemory;
  return isRdma(transport) ? Link::Rdma : Link::None;
}

// A line for each: "tfd:       12 events:       1d data:     7f8a24004d00  pos:0 ino:5d3e1 sdev:8".
std::vector<int> watchedBy(int epoll, std::uint32_t wanted) {
  std::vector<int> found;
  std::ifstream lines(fmt::format("/proc/self/fdinfo/{}", epoll));
  for (std::string line; std::getline(lines, line);) {
    int fd = -1;
    unsigned events = 0;
    if (std::sscanf(line.c_str(), "tfd: %d events: %x", &fd, &events) == 2 && (events & wanted) != 0)
      found.push_back(fd);
  }
  return found;
}

/// A worker's epoll set holds one for each TCP interface. A socket that connects waits for room, as a full one does.
std::vector<int> socketsThatWaitForRoom(int workerFd) {
  std::vector<int> sockets;
  for (int const interface : watchedBy(workerFd, EPOLLIN)) {
    std::ranges::copy(watchedBy(interface, EPOLLOUT), std::back_inserter(sockets));
  }
  return sockets;
}

/// Asks by name, because UCX may have closed the descriptor, and another thread may have been given its number.
std::optional<ino_t> socketInode(int fd) {
  struct stat status{};
  if (::stat(fmt::format("/proc/self/fd/{}", fd).c_str(), &status) != 0) return std::nullopt;
  return S_ISSOCK(status.st_mode) ? std::optional(status.st_ino) : std::nullopt;
}

}  // namespace

void DialledSockets::beforeDialling(int workerFd) { earlier_ = socketsThatWaitForRoom(workerFd); }

void DialledSockets::afterDialling(int workerFd) {
  auto const earlier = std::exchange(earlier_, {});
  for (int const fd : socketsThatWaitForRoom(workerFd)) {
    auto const inode = socketInode(fd);
    if (inode && std::ranges::count(earlier, fd) == 0) sockets_.push_back({fd, *inode});
  }
}

void DialledSockets::shutDown() {
  for (auto const [fd, inode] : std::exchange(sockets_, {})) {
    if (socketInode(fd) != inode) continue;
    ::shutdown(fd, SHUT_RDWR);
    // The goodbye may have come already. Nothing more can.
    std::array<std::byte, 4_KiB> unread{};
    while (::recv(fd, unread.data(), unread.size(), MSG_DONTWAIT) > 0) continue;
  }
}

EndpointTransports transportsOf(ucp_ep_h endpoint) { return parseEndpointInfo(printed(ucp_ep_print_info, endpoint)); }

// A line for each of UCX's own lanes: "#  lane[0]:  2:tcp/lo.0 md[1] -> md[1]/tcp/sysdev[255] am rma_bw#0".
EndpointTransports parseEndpointInfo(std::string const& text) {
  EndpointTransports found;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    auto const slash = line.find('/');
    if (line.find(" lane[") == std::string::npos || slash == std::string::npos) continue;
    auto const start = line.rfind(':', slash) + 1;
    auto const transport = line.substr(start, slash - start);
    bool const bulk = line.find(" rma_bw#") != std::string::npos;
    if ((line + ' ').find(" am ") != std::string::npos) found.messages = linkOf(transport);
    found.rdmaReads |= bulk && isRdma(transport);
    found.cudaIpc |= bulk && transport == "cuda_ipc";
  }
  return found;
}

ContextResources resourcesOf(ucp_context_h context) {
  return parseContextInfo(printed(ucp_context_print_info, context));
}

// A line for each: "#  resource 0  :  md 0  dev 0  flags -- tcp/lo".
ContextResources parseContextInfo(std::string const& text) {
  ContextResources found;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    auto const device = line.substr(line.rfind(' ') + 1);
    unsigned domain = 0;
    if (std::sscanf(line.c_str(), "# resource %*u : md %u", &domain) != 1 || device.find('/') == device.npos) continue;
    found.devices.push_back(device);
    if (isRdma(device) && domain < 64) found.rdmaDomains |= std::uint64_t{1} << domain;
  }
  return found;
}

bool isRdma(std::string_view transport) {
  return transport.starts_with("rc") || transport.starts_with("dc") || transport.starts_with("ud") ||
         transport.starts_with("srd");
}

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

bool isHarmlessWarning(std::string_view logLine) {
  return logLine.starts_with("invalid configuration") || logLine.find("was not returned to mpool") != logLine.npos;
}

bool saysNoCommonTransport(std::string_view logLine) { return logLine.find(" transport to ") != logLine.npos; }

bool modifyConfig(ucp_config_t* config, std::string const& name, std::string const& value) {
  unsigned minor = 0;  // Of the loaded library, which may differ from that of the headers.
  std::sscanf(ucp_get_version_string(), "%*u.%u", &minor);
  bool accepted = ucp_config_modify(config, name.c_str(), value.c_str()) == UCS_OK;
  for (std::string_view const prefix : {"TCP_", "CUDA_IPC_"}) {
    if (minor >= 18 || !name.starts_with(prefix)) continue;
    accepted |= ucp_config_modify(config, name.c_str() + prefix.size(), value.c_str()) == UCS_OK;
  }
  return accepted;
}

void loadModules() {
  uct_component_h* components = nullptr;
  unsigned count = 0;
  if (uct_query_components(&components, &count) == UCS_OK) uct_release_component_list(components);
}

void releaseHangUpSignal() {
  if (std::getenv("UCX_DEBUG_SIGNO") != nullptr) return;
  struct sigaction current{};
  Dl_info owner{};
  if (sigaction(SIGHUP, nullptr, &current) != 0) return;
  if (dladdr(reinterpret_cast<void*>(current.sa_handler), &owner) == 0) return;
  // The handler may belong to another copy of UCX in the process, such as NIXL's.
  Dl_info ours{};
  if (dladdr(reinterpret_cast<void*>(&ucs_debug_disable_signal), &ours) == 0) return;
  if (owner.dli_fbase == ours.dli_fbase) ucs_debug_disable_signal(SIGHUP);
}

}  // namespace kvferry::detail::transport::ucx
