#include "host/memory_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <system_error>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::bufferpool {
namespace {

constexpr int kSizeSeals = F_SEAL_SHRINK | F_SEAL_GROW;

std::string nameFor(std::string const& token) { return "kvferry-" + token; }

MemoryFile create(Bytes size) {
  MemoryFile file{.token = randomId(), .size = size};
  file.fd = FileDescriptor(::memfd_create(nameFor(file.token).c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file.fd) failSystem("cannot create a memfd");
  // Only a second line of defence, behind the rules for /proc, so a sandbox that lacks it is no obstacle.
  ::fchmod(file.fd.get(), S_IRUSR | S_IWUSR);
  if (::ftruncate(file.fd.get(), static_cast<off_t>(size)) != 0) failSystem("cannot size a memfd");
  return file;
}

void seal(MemoryFile const& file, int seals) {
  if (::fcntl(file.fd.get(), F_ADD_SEALS, seals | F_SEAL_SEAL) != 0) failSystem("cannot seal a memfd");
}

[[noreturn]] void failAsGone(int pid) {
  fail(ErrorCode::Unsupported,
       "process {} does not hold the exported memory: the peer has ended or withdrawn it, or is in another PID "
       "namespace (containers need to share one, or a --socket-dir)",
       pid);
}

[[noreturn]] void failToReach(int pid, int number = errno) {
  if (number == ENOENT || number == ESRCH) failAsGone(pid);
  if (number == EACCES || number == EPERM) {
    fail(ErrorCode::Unsupported,
         "the descriptors of process {} may not be opened: it belongs to another user or container, or is not dumpable",
         pid);
  }
  fail(ErrorCode::Unsupported, "cannot open the memory of process {}: {}", pid,
       std::generic_category().message(number));
}

void requireNamed(std::string const& link, std::string const& token, int pid) {
  std::array<char, 128> buffer{};
  auto const length = ::readlink(link.c_str(), buffer.data(), buffer.size());
  if (length < 0) failToReach(pid);
  std::string_view target(buffer.data(), static_cast<std::size_t>(length));
  if (constexpr std::string_view kSuffix = " (deleted)"; target.ends_with(kSuffix))
    target.remove_suffix(kSuffix.size());
  if (target.starts_with('/')) target.remove_prefix(1);
  if (target != "memfd:" + nameFor(token)) failAsGone(pid);
}

}  // namespace

MemoryFile MemoryFile::zeroed(Bytes size) {
  auto file = create(size);
  seal(file, kSizeSeals);
  return file;
}

MemoryFile MemoryFile::holding(std::string_view text) {
  auto file = create(text.size());
  if (::pwrite(file.fd.get(), text.data(), text.size(), 0) != std::ssize(text)) failSystem("cannot write to a memfd");
  seal(file, kSizeSeals | F_SEAL_WRITE);
  return file;
}

MemoryFile MemoryFile::openFrom(int pid, int fd, std::string const& token, bool writable) {
  // Opening a device or a pipe has effects, so the name is checked first. The descriptor may be replaced meanwhile, so
  // it is checked again on an O_PATH handle, which has none, and the file is opened through that.
  auto const theirs = fmt::format("/proc/{}/fd/{}", pid, fd);
  requireNamed(theirs, token, pid);
  FileDescriptor const handle(::open(theirs.c_str(), O_PATH | O_CLOEXEC));
  if (!handle) failToReach(pid);
  return openGiven(pid, handle, token, writable);
}

MemoryFile MemoryFile::openGiven(int pid, FileDescriptor const& handle, std::string const& token, bool writable) {
  auto const ours = fmt::format("/proc/self/fd/{}", handle.get());
  requireNamed(ours, token, pid);
  FileDescriptor opened(::open(ours.c_str(), (writable ? O_RDWR : O_RDONLY) | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
  if (!opened) failToReach(pid);

  int const seals = ::fcntl(opened.get(), F_GET_SEALS);
  if (seals < 0 || (seals & kSizeSeals) != kSizeSeals) {
    fail(ErrorCode::Unsupported, "the memory of process {} is not sealed against resizing", pid);
  }
  struct stat status{};
  if (::fstat(opened.get(), &status) != 0) failToReach(pid);
  if (status.st_uid != ::geteuid()) {
    fail(ErrorCode::Unsupported, "the memory of process {} belongs to another user (uid {}, not {})", pid,
         status.st_uid, ::geteuid());
  }
  return {std::move(opened), token, static_cast<Bytes>(status.st_size)};
}

}  // namespace kvferry::detail::bufferpool
