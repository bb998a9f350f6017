#include "kvferry/detail/launcher.hpp"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/text.hpp"

namespace kvferry::detail {
namespace {

struct Variables {
  char const* launcher;
  char const* rank;
  char const* size;
  char const* localRank;
  char const* localSize;
  std::array<char const*, 2> job;
};

// SLURM_STEP_NUM_TASKS is set by srun alone. SLURM_NTASKS is also set in a batch script, which is not a rank.
constexpr std::array<Variables, 4> kLaunchers{{
    {"torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", {"MASTER_ADDR", "MASTER_PORT"}},
    {"mpirun",
     "OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE",
     {"PMIX_NAMESPACE", "OMPI_MCA_orte_hnp_uri"}},
    {"mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", {}},
    {"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", nullptr, {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
}};

std::string_view variable(char const* name) {
  auto const* value = name != nullptr ? std::getenv(name) : nullptr;
  return value != nullptr ? value : "";
}

std::optional<unsigned> number(char const* name) {
  auto const text = variable(name);
  if (text.empty()) return std::nullopt;
  if (auto const value = toNumber<unsigned>(text)) return value;
  fail(ErrorCode::InvalidArgument, "the launcher's variable {} is '{}', which is not a number", name, printable(text));
}

/// The numeric address without its scope, as text. Empty for another family than IP.
std::string comparableHost(sockaddr const* address) {
  std::array<char, NI_MAXHOST> text{};
  if (address == nullptr) return {};
  socklen_t const size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  if (::getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) != 0) return {};
  std::string const host(text.data(), std::strcspn(text.data(), "%"));
  // The whole of 127/8 is the loopback interface's, though it lists only one address.
  return host.starts_with("127.") ? "127.0.0.1" : host;
}

/// The network interface that has `host`, a name or a numeric address. Empty for a wildcard or a foreign address.
std::optional<std::string> interfaceOf(std::string const& host) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* addresses = nullptr;
  if (::getaddrinfo(host.c_str(), nullptr, &hints, &addresses) != 0) return std::nullopt;
  std::unique_ptr<addrinfo, void (*)(addrinfo*)> const ownedAddresses(addresses, ::freeaddrinfo);

  ifaddrs* interfaces = nullptr;
  if (::getifaddrs(&interfaces) != 0) failSystem("cannot list the network interfaces");
  std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> const ownedInterfaces(interfaces, ::freeifaddrs);

  for (auto const* address = addresses; address != nullptr; address = address->ai_next) {
    for (auto const* interface = interfaces; interface != nullptr; interface = interface->ifa_next) {
      if (comparableHost(interface->ifa_addr) == comparableHost(address->ai_addr)) return interface->ifa_name;
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<LauncherRank> launcherRank() {
  for (auto const& names : kLaunchers) {
    if (variable(names.rank).empty() || variable(names.size).empty() || variable(names.localRank).empty()) continue;
    LauncherRank found{.launcher = names.launcher,
                       .rank = *number(names.rank),
                       .size = *number(names.size),
                       .localRank = *number(names.localRank),
                       .localSize = number(names.localSize),
                       .job = fmt::format("{}/{}", variable(names.job[0]), variable(names.job[1]))};
    if (found.rank >= found.size) {
      fail(ErrorCode::InvalidArgument, "{} is {}, but {} is {}", names.rank, found.rank, names.size, found.size);
    }
    // MPICH names no job, but one host's ranks are children of one proxy.
    if (found.job == "/") found.job = fmt::format("parent {}", ::getppid());
    return found;
  }
  return std::nullopt;
}

void selectNcclInterface(std::string const& listenHost, std::string_view dataInterface) {
  auto const names = dataInterface.empty() ? interfaceOf(listenHost) : std::string(dataInterface);
  // Without the "=", NCCL takes each name as a prefix.
  if (names) ::setenv("NCCL_SOCKET_IFNAME", ("=" + *names).c_str(), 0);
}

}  // namespace kvferry::detail
