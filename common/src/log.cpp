#include "kvferry/detail/log.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <array>
#include <cstdlib>
#include <memory>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail {
namespace {

spdlog::level::level_enum convert(LogLevel level) {
  constexpr std::array kLevels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn, spdlog::level::err,
                               spdlog::level::off};
  return kLevels[static_cast<std::size_t>(level)];
}

/// Never destroyed, since threads may log during exit, and outside spdlog's registry, which is the host program's.
spdlog::logger& logger() {
  static auto* const instance = [] {
    auto* created = new spdlog::logger("kvferry", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    created->set_level(spdlog::level::warn);
    try {
      if (char const* name = std::getenv("KVFERRY_LOG_LEVEL")) created->set_level(convert(parseLogLevel(name)));
    } catch (Error const& error) {
      created->warn("KVFERRY_LOG_LEVEL: {}", error.what());
    }
    return created;
  }();
  return *instance;
}

}  // namespace

LogLevel parseLogLevel(std::string_view name) {
  constexpr std::array<std::string_view, 5> kNames{"debug", "info", "warning", "error", "off"};
  return parseName<LogLevel>("a log level", name, kNames);
}

void setLogLevel(LogLevel level) { logger().set_level(convert(level)); }

bool logs(LogLevel level) { return logger().should_log(convert(level)); }

void writeLog(LogLevel level, std::string_view text) { logger().log(convert(level), "{}", printable(text, 4096)); }

}  // namespace kvferry::detail
