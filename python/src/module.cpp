#include <mutex>
#include <vector>

#include "bindings.hpp"
#include "kvferry/version.hpp"
#include "lifetime.hpp"

namespace kvferry::python {
namespace {

struct Dropped {
  std::mutex mutex;
  std::vector<std::shared_ptr<void>> objects;
};

/// Never destroyed, since that would touch Python objects after the interpreter has gone.
Dropped& dropped() {
  static auto* const instance = new Dropped;
  return *instance;
}

bool holdsGil() {
#ifdef Py_LIMITED_API
  // The stable ABI lacks PyGILState_Check. From Python 3.12 on, this is null on a thread that does not hold the GIL.
  return Py_IsInitialized() != 0 && PyThreadState_GetDict() != nullptr;
#else
  return Py_IsInitialized() != 0 && PyGILState_Check() != 0;
#endif
}

void translate(std::exception_ptr const& pointer, void* /*payload*/) {
  try {
    std::rethrow_exception(pointer);
  } catch (Error const& error) {
    auto const exception = toException(error);
    PyErr_SetObject(exception.type().ptr(), exception.ptr());
  }
}

}  // namespace

ReleasedGil::~ReleasedGil() {
  try {
    PyEval_RestoreThread(thread_);
  } catch (...) {
    // An exiting interpreter ends other threads with pthread_exit, and unwinding out of a destructor would abort.
    for (;;) pause();
  }
}

std::shared_ptr<void> keepAlive(std::shared_ptr<void> object) {
  auto* const pointer = object.get();
  return {pointer, [object = std::move(object)](void* /*pointer*/) mutable {
            if (holdsGil()) return object.reset();
            std::scoped_lock const lock(dropped().mutex);
            dropped().objects.push_back(std::move(object));
          }};
}

void releaseDropped() {
  // Declared first, so that finalisers run after the lock is released.
  std::vector<std::shared_ptr<void>> objects;
  std::scoped_lock const lock(dropped().mutex);
  objects.swap(dropped().objects);
}

nb::object toException(Error const& error) {
  std::string_view const text = error.what();
  auto const message = nb::steal(PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
  if (!message) throw nb::python_error();
  return nb::module_::import_("kvferry.errors").attr("_from_code")(error.code(), message);
}

}  // namespace kvferry::python

NB_MODULE(_core, module) {
  using namespace kvferry;
  using namespace kvferry::python;

  // Daemon threads and forked children legitimately hold objects at exit.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);

  module.def("version", &version);
  module.def("release_dropped", &releaseDropped);
  module.def(
      "remedy_for",
      [](std::string_view code) { return toString(remedyFor(parseErrorCode(code).value_or(ErrorCode::Internal))); },
      nb::arg("code"));

  bindSpec(module);
  bindLayout(module);
  bindCache(module);
  bindOutcome(module);
  bindTransceiver(module);
  bindClient(module);
}
