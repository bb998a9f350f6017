#include "kvferry/detail/system.hpp"

#include <pthread.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include <poll.h>
#include <sys/socket.h>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include "kvferry/detail/cgroups.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail {

FileDescriptor::~FileDescriptor() {
  if (fd_ >= 0) ::close(fd_);
}

Doorbell::Doorbell() : fd_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!fd_) failSystem("cannot create an eventfd");
}

void Doorbell::ring() const noexcept { ::eventfd_write(fd_.get(), 1); }

void Doorbell::clear() const noexcept {
  eventfd_t count = 0;
  ::eventfd_read(fd_.get(), &count);
}

int awaitSocket(int socket, short events, Duration timeout) {
  auto const deadline = deadlineAfter(Clock::now(), timeout);
  for (;;) {
    auto const left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    pollfd entry{socket, events, 0};
    if (::poll(&entry, 1, static_cast<int>(std::clamp<std::int64_t>(left, 0, INT_MAX))) > 0) return entry.revents;
    if (Clock::now() >= deadline) return 0;
  }
}

bool isThisUsers(FileDescriptor const& connection) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return ::getsockopt(connection.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == ::geteuid();
}

std::string variable(char const* name) {
  char const* const value = name != nullptr ? std::getenv(name) : nullptr;
  return value != nullptr ? value : "";
}

std::map<std::string, std::string> variables() {
  std::map<std::string, std::string> all;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (char* const equals = std::strchr(*entry, '=')) all.emplace(std::string(*entry, equals), equals + 1);
  }
  return all;
}

std::string bootId() {
  std::string id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id;
}

std::uint64_t randomWord() {
  std::uint64_t word = 0;
  if (::getentropy(&word, sizeof word) != 0) failSystem("cannot read random bytes");
  return word;
}

std::string randomId() { return fmt::format("{:016x}{:016x}", randomWord(), randomWord()); }

unsigned usableCores() {
  cpu_set_t allowed;
  auto const cores = ::sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? static_cast<unsigned>(CPU_COUNT(&allowed))
                                                                           : std::thread::hardware_concurrency();
  return std::max(std::min(cores, cgroupCoreQuota().value_or(cores)), 1U);
}

void nameThread(std::string const& name) { ::pthread_setname_np(::pthread_self(), name.substr(0, 15).c_str()); }

}  // namespace kvferry::detail
