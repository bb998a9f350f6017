#pragma once

#include <mutex>

// Clang's -Wthread-safety checks these. libstdc++'s own types carry no annotations.
#ifdef __clang__
#define KVFERRY_THREAD_SAFETY(attribute) __attribute__((attribute))
#else
#define KVFERRY_THREAD_SAFETY(attribute)
#endif

#define KVFERRY_GUARDED_BY(mutex) KVFERRY_THREAD_SAFETY(guarded_by(mutex))
#define KVFERRY_REQUIRES(...) KVFERRY_THREAD_SAFETY(requires_capability(__VA_ARGS__))

namespace kvferry::detail {

class KVFERRY_THREAD_SAFETY(capability("mutex")) Mutex : public std::mutex {
 public:
  /// Tells the analysis what it cannot see: that this callback or override is only ever called under the lock.
  void assumeHeld() const KVFERRY_THREAD_SAFETY(assert_capability()) {}
};

/// Holds a Mutex for a scope. It is a std::unique_lock, so a std::condition_variable can wait on it.
class KVFERRY_THREAD_SAFETY(scoped_lockable) Lock : public std::unique_lock<std::mutex> {
 public:
  explicit Lock(Mutex& mutex) KVFERRY_THREAD_SAFETY(acquire_capability(mutex)) : unique_lock(mutex) {}
  ~Lock() KVFERRY_THREAD_SAFETY(release_capability()) {}

  void lock() KVFERRY_THREAD_SAFETY(acquire_capability()) { unique_lock::lock(); }
  void unlock() KVFERRY_THREAD_SAFETY(release_capability()) { unique_lock::unlock(); }
};

}  // namespace kvferry::detail
