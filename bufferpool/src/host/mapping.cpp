#include "host/mapping.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "host/available.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/rounding.hpp"

namespace kvferry::detail::bufferpool {
namespace {

// MADV_POPULATE_READ and _WRITE (Linux 5.14) and MADV_COLLAPSE (6.1), which older headers lack.
constexpr int kPopulateRead = 22;
constexpr int kPopulateWrite = 23;
constexpr int kCollapse = 25;

[[noreturn]] void failToGet(Bytes size, int number = errno) {
  if (number == ENOMEM || number == ENOSPC || number == EFAULT) {
    fail(ErrorCode::OutOfMemory, "the host has no room for {}", formatBytes(size));
  }
  failSystem(fmt::format("cannot map {} of host memory", formatBytes(size)), number);
}

std::shared_ptr<std::byte> mapAligned(Bytes size, int protection, int flags, int fd) {
  Bytes const alignment = size >= kHugePage ? kHugePage : pageSize();
  Bytes const reserved = size + alignment - pageSize();
  void* const area = ::mmap(nullptr, reserved, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (area == MAP_FAILED) failToGet(size);
  std::shared_ptr<void> const owner(area, [reserved](void* address) { ::munmap(address, reserved); });

  auto* const data = reinterpret_cast<std::byte*>(roundUp(reinterpret_cast<std::uintptr_t>(area), alignment));
  if (::mmap(data, size, protection, flags | MAP_FIXED, fd, 0) == MAP_FAILED) failToGet(size);
  if (size >= kHugePage) ::madvise(data, size, MADV_HUGEPAGE);
  return {owner, data};
}

/// Most hosts give shared memory no huge pages on a fault, but do when asked outright, if each has a page to start
/// from.
void tryHugePages(int fd, std::byte* data, Bytes begin, Bytes end) {
  for (Bytes offset = begin; offset + kHugePage <= end; offset += kHugePage) {
    if (::pwrite(fd, "", 1, static_cast<off_t>(offset)) != 1) return;
    if (::madvise(data + offset, kHugePage, kCollapse) != 0 && errno != EAGAIN) return;
  }
}

void commitRange(int fd, std::byte* data, Bytes begin, Bytes end) {
  tryHugePages(fd, data, begin, end);
  if (::madvise(data + begin, end - begin, kPopulateWrite) == 0) return;
  while (::fallocate(fd, 0, static_cast<off_t>(begin), static_cast<off_t>(end - begin)) != 0) {
    if (errno != EINTR) failToGet(end);
  }
  prefault(data + begin, end - begin);
}

}  // namespace

Bytes pageSize() {
  static auto const size = static_cast<Bytes>(::sysconf(_SC_PAGESIZE));
  return size;
}

void requireHostBytes(Bytes size) {
  if (Bytes const available = availableHostBytes(); size > available) {
    fail(ErrorCode::OutOfMemory, "cannot allocate {} of host memory: only {} is available to this process",
         formatBytes(size), formatBytes(available));
  }
}

std::shared_ptr<std::byte> mapPrivate(Bytes size) {
  return mapAligned(size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
}

std::shared_ptr<std::byte> mapShared(int fd, Bytes size, int protection) {
  return mapAligned(size, protection, MAP_SHARED, fd);
}

void commit(int fd, std::byte* data, Bytes size) {
  // Ranks that start together each saw the same free memory, so it is checked again at every step.
  constexpr Bytes kStep = 256_MiB;
  for (Bytes done = 0; done < size; done += kStep) {
    if (done > 0) requireHostBytes(size - done);
    commitRange(fd, data, done, std::min(size, done + kStep));
  }
}

void prefault(std::byte const* data, Bytes size) {
  if (::madvise(const_cast<std::byte*>(data), size, kPopulateRead) == 0) return;
  for (Bytes offset = 0; offset < size; offset += pageSize()) {
    [[maybe_unused]] auto const touched = *static_cast<std::byte const volatile*>(data + offset);
  }
}

}  // namespace kvferry::detail::bufferpool
