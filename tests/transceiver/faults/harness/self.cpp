#include "transceiver/faults/harness/self.hpp"

#include <linux/capability.h>
#include <malloc.h>
#include <netdb.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "kvferry/detail/fail.hpp"

namespace kvferry::test {
namespace {

namespace fs = std::filesystem;

bool isolated = false;

std::size_t entriesIn(char const* folder) {
  return static_cast<std::size_t>(std::distance(fs::directory_iterator(folder), {}));
}

}  // namespace

Vitals ownVitals() {
  // An audit frees a copy of the whole pool, which the allocator would keep.
  ::malloc_trim(0);
  Vitals vitals{.descriptors = entriesIn("/proc/self/fd"), .threads = entriesIn("/proc/self/task")};
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("/memfd:") != line.npos || line.find("/dev/shm/") != line.npos) ++vitals.sharedMappings;
  }
  Bytes size = 0;
  Bytes resident = 0;
  Bytes shared = 0;
  std::ifstream("/proc/self/statm") >> size >> resident >> shared;
  vitals.privateBytes = (resident - shared) * static_cast<Bytes>(::getpagesize());
  auto const heap = ::mallinfo2();
  vitals.heapBytes = heap.uordblks + heap.hblkhd;
  return vitals;
}

std::string ownListeners() {
  std::string listeners;
  for (auto const& entry : fs::directory_iterator("/proc/self/fd")) {
    int const fd = std::stoi(entry.path().filename());
    int listens = 0;
    socklen_t size = sizeof listens;
    if (::getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size) != 0 || listens == 0) continue;
    sockaddr_storage storage{};
    auto* const address = reinterpret_cast<sockaddr*>(&storage);
    size = sizeof storage;
    if (::getsockname(fd, address, &size) != 0 || storage.ss_family == AF_UNIX) continue;
    std::array<char, NI_MAXHOST> host{};
    std::array<char, NI_MAXSERV> port{};
    ::getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(), NI_NUMERICHOST | NI_NUMERICSERV);
    listeners += fmt::format("{}:{} ", host.data(), port.data());
  }
  return listeners;
}

void hideSelf() {
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> rights{};
  if (::syscall(SYS_capget, &header, rights.data()) != 0) detail::failSystem("cannot read the process's capabilities");
  rights[CAP_TO_INDEX(CAP_SYS_PTRACE)].effective &= ~CAP_TO_MASK(CAP_SYS_PTRACE);
  if (::syscall(SYS_capset, &header, rights.data()) != 0 || ::prctl(PR_SET_DUMPABLE, 0) != 0) {
    detail::failSystem("cannot hide the process");
  }
}

bool canSee(int pid) {
  std::error_code error;
  return !fs::read_symlink(fmt::format("/proc/{}/fd/0", pid), error).empty();
}

std::string isolateSelf() {
  // UCX reads its devices from /sys, which shows the namespace of whoever mounted it.
  if (::unshare(CLONE_NEWNET | CLONE_NEWNS) != 0 || ::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0 ||
      ::mount("sysfs", "/sys", "sysfs", MS_RDONLY, nullptr) != 0) {
    return "cannot make a network namespace: " + std::generic_category().message(errno);
  }
  isolated = true;
  return runIp("link set lo up") ? "" : "the command 'ip' does not work";
}

bool runIp(std::string const& arguments) {
  if (!isolated) throw std::logic_error("the host's own network must be left alone");
  return std::system(("PATH=$PATH:/usr/sbin:/sbin ip " + arguments).c_str()) == 0;
}

}  // namespace kvferry::test
