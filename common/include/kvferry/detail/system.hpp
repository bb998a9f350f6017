#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "kvferry/units.hpp"

namespace kvferry::detail {

/// Owns a file descriptor.
class FileDescriptor {
 public:
  FileDescriptor() = default;
  explicit FileDescriptor(int fd) : fd_(fd) {}
  FileDescriptor(FileDescriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  FileDescriptor& operator=(FileDescriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~FileDescriptor();

  int get() const noexcept { return fd_; }
  explicit operator bool() const noexcept { return fd_ >= 0; }

  /// Gives up ownership.
  int release() noexcept { return std::exchange(fd_, -1); }

 private:
  int fd_ = -1;
};

/// A descriptor that is readable from ring() until clear(). Thread-safe.
class Doorbell {
 public:
  Doorbell();

  void ring() const noexcept;
  void clear() const noexcept;
  int fd() const noexcept { return fd_.get(); }

 private:
  FileDescriptor fd_;
};

/// Blocks until one of poll()'s `events` comes. Gives those that came, or 0 after `timeout`.
int awaitSocket(int socket, short events, Duration timeout);

/// Whether the kernel says that the other end of a Unix socket is a process of this user.
bool isThisUsers(FileDescriptor const& connection);

/// From the environment. Empty if it is not set, or `name` is null.
std::string variable(char const* name);

/// All of the environment's values, by their names.
std::map<std::string, std::string> variables();

/// Equal in all processes under one running kernel. Empty if the kernel does not tell it.
std::string bootId();

/// From the system's cryptographic generator.
std::uint64_t randomWord();

/// 128 such bits in hexadecimal.
std::string randomId();

/// The cores that this process may run on, within its affinity mask and its cgroup's quota.
unsigned usableCores();

/// Names the calling thread for debuggers and `top`.
void nameThread(std::string const& name);

/// `now + duration`, without overflow for durations that mean "never".
inline TimePoint deadlineAfter(TimePoint now, Duration duration) {
  constexpr Duration kLongest = std::chrono::hours(24 * 365 * 10);
  return now + (duration < kLongest ? duration : kLongest);
}

}  // namespace kvferry::detail
