#pragma once

#include <fmt/core.h>

#include <string_view>
#include <utility>

namespace kvferry::detail {

enum class LogLevel { Debug, Info, Warning, Error, Off };

/// Logs go to stderr. The level starts as KVFERRY_LOG_LEVEL says, or at warning.
void setLogLevel(LogLevel level);
LogLevel parseLogLevel(std::string_view name);
bool logs(LogLevel level);

/// Writes one line, with control characters escaped.
void writeLog(LogLevel level, std::string_view text);

template <class... Args>
void log(LogLevel level, fmt::format_string<Args...> format, Args&&... args) {
  if (logs(level)) writeLog(level, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace kvferry::detail
