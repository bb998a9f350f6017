#include "ucx/library.hpp"

#include <dlfcn.h>
#include <ucs/debug/debug.h>
#include <uct/api/uct.h>

#include <array>
#include <csignal>
#include <cstdarg>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"

// This header has no C++ guard of its own in some releases.
extern "C" {
#include <ucs/debug/log_def.h>
}

namespace kvferry::detail::ucx {
namespace {

thread_local std::string* trappedError = nullptr;

ucs_log_func_rc_t onLog(char const* /*file*/, unsigned /*line*/, char const* /*function*/, ucs_log_level_t level,
                        ucs_log_component_config_t const* /*component*/, char const* format, va_list arguments) {
  static bool const userChoseFile = std::getenv("UCX_LOG_FILE") != nullptr;
  std::array<char, 1024> buffer{};
  va_list copy;
  va_copy(copy, arguments);
  std::vsnprintf(buffer.data(), buffer.size(), format, copy);
  va_end(copy);
  std::string_view const text = buffer.data();

  // The first is about settings for a transport or a release that is not here. The second follows a forced close.
  bool const expected =
      text.starts_with("invalid configuration") || text.find("was not returned to mpool") != text.npos;
  bool const trapped = trappedError != nullptr && level == UCS_LOG_LEVEL_ERROR;
  if (trapped && trappedError->empty()) *trappedError = text;
  if (expected || trapped) {
    log(LogLevel::Debug, "UCX: {}", text);
  } else if (userChoseFile || level == UCS_LOG_LEVEL_FATAL) {
    return UCS_LOG_FUNC_RC_CONTINUE;
  } else if (level <= UCS_LOG_LEVEL_WARN) {
    log(LogLevel::Warning, "UCX: {}", text);
  } else {
    std::fprintf(stderr, "UCX: %s\n", buffer.data());  // Only ever asked for, with UCX_LOG_LEVEL.
  }
  return UCS_LOG_FUNC_RC_STOP;
}

/// On being loaded, UCX takes SIGHUP to mean "log everything from now on".
void releaseHangUpSignal() {
  if (std::getenv("UCX_DEBUG_SIGNO") != nullptr) return;
  struct sigaction current{};
  Dl_info owner{};
  if (sigaction(SIGHUP, nullptr, &current) != 0) return;
  if (dladdr(reinterpret_cast<void*>(current.sa_handler), &owner) == 0) return;
  // The handler may belong to another copy of UCX in the process, such as NIXL's.
  Dl_info ours{};
  if (dladdr(reinterpret_cast<void*>(&ucs_debug_disable_signal), &ours) == 0) return;
  if (owner.dli_fbase == ours.dli_fbase) ucs_debug_disable_signal(SIGHUP);
}

/// Recent releases refuse a setting whose module is not loaded yet.
void loadModules() {
  uct_component_h* components = nullptr;
  unsigned count = 0;
  if (uct_query_components(&components, &count) == UCS_OK) uct_release_component_list(components);
}

}  // namespace

void prepareLibrary() {
  static std::once_flag once;
  std::call_once(once, [] {
    ucs_log_push_handler(onLog);
    // UCX logs from its own destructors, when our logger is gone.
    log(LogLevel::Debug, "using UCX {}", ucp_get_version_string());
    std::atexit(ucs_log_pop_handler);
    releaseHangUpSignal();
    loadModules();
  });
}

unsigned minorVersion() {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  ucp_get_version(&major, &minor, &release);
  return minor;
}

ErrorTrap::ErrorTrap() : outer_(std::exchange(trappedError, &firstError_)) {}

ErrorTrap::~ErrorTrap() { trappedError = outer_; }

void ErrorTrap::check(ucs_status_t status, std::string_view action, ErrorCode code) const {
  if (status == UCS_OK) return;
  fail(code, "UCX could not {}: {}{}", action, ucs_status_string(status),
       firstError_.empty() ? "" : " (" + printable(firstError_, 400) + ")");
}

std::string printed(std::function<void(std::FILE*)> const& print) {
  char* text = nullptr;
  std::size_t size = 0;
  std::FILE* const stream = open_memstream(&text, &size);
  if (stream == nullptr) failSystem("cannot open a memory stream");
  print(stream);
  std::fclose(stream);
  Owner<char, std::free> const owner(text);
  return {text, size};
}

}  // namespace kvferry::detail::ucx
