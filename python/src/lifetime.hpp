#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <functional>
#include <memory>
#include <utility>

#include "kvferry/error.hpp"

namespace kvferry::python {

/// Releases the GIL for a scope. Unlike nanobind's guard, it is safe on a daemon thread while the interpreter exits.
class ReleasedGil {
 public:
  ReleasedGil() : thread_(PyEval_SaveThread()) {}
  ReleasedGil(ReleasedGil const&) = delete;
  ReleasedGil& operator=(ReleasedGil const&) = delete;
  ~ReleasedGil();

 private:
  PyThreadState* thread_;
};

/// Calls a function without the GIL. The arguments have been converted by then.
auto withoutGil(auto function, auto&&... arguments) {
  ReleasedGil const released;
  return std::invoke(function, std::forward<decltype(arguments)>(arguments)...);
}

/// Owns a Python object, and may be dropped on any thread. kvferry's threads never take the GIL, because close() and
/// exit wait for them; what they drop is kept until releaseDropped().
std::shared_ptr<void> keepAlive(std::shared_ptr<void> object);

/// Needs the GIL.
void releaseDropped();

/// The same object, except that a forked child never destroys it: its threads are gone, and its locks may be held.
template <class T>
std::shared_ptr<T> leakIfForked(std::shared_ptr<T> object) {
  auto* const pointer = object.get();
  auto* const holder = new std::shared_ptr<T>(std::move(object));
  return std::shared_ptr<T>(pointer, [holder, process = getpid()](T* /*pointer*/) {
    if (getpid() == process) delete holder;
  });
}

/// An object with threads or locks, for the process that made it only.
template <class T>
class ProcessLocal {
 public:
  explicit ProcessLocal(T object) : object_(leakIfForked(std::make_shared<T>(std::move(object)))) {}

  bool isInItsProcess() const { return getpid() == process_; }

  T& operator*() const {
    if (!isInItsProcess()) {
      throw Error(ErrorCode::Closed, "this object was made before fork(), and works only in the parent process");
    }
    return *object_;
  }

  T* operator->() const { return &**this; }

 private:
  std::shared_ptr<T> object_;
  pid_t process_ = getpid();
};

}  // namespace kvferry::python
