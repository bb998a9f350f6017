#include "kvferry/detail/system.hpp"

#include <pthread.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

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
