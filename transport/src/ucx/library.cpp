#include "ucx/library.hpp"

#include <array>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"
#include "ucx/workarounds.hpp"

// This header has no C++ guard of its own in some releases.
extern "C" {
#include <ucs/debug/log_def.h>
}

namespace kvferry::detail::transport::ucx {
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

  bool const trapped = trappedError != nullptr && level == UCS_LOG_LEVEL_ERROR;
  if (trapped && trappedError->empty()) *trappedError = text;
  if (isHarmlessWarning(text) || trapped) {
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

ErrorTrap::ErrorTrap() : outer_(std::exchange(trappedError, &firstError_)) {}

ErrorTrap::~ErrorTrap() { trappedError = outer_; }

void ErrorTrap::check(ucs_status_t status, std::string_view action, ErrorCode code) const {
  if (status == UCS_OK) return;
  fail(code, "UCX could not {}: {}{}", action, ucs_status_string(status),
       firstError_.empty() ? "" : " (" + printable(firstError_, 400) + ")");
}

}  // namespace kvferry::detail::transport::ucx
