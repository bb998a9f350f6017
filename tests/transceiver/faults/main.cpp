#include <gtest/gtest.h>

#include <charconv>
#include <iostream>

#include "transceiver/faults/harness/commands.hpp"
#include "transceiver/faults/soak.hpp"

namespace {

std::optional<std::uint64_t> valueOf(std::string_view argument, std::string_view prefix) {
  if (!argument.starts_with(prefix)) return std::nullopt;
  std::uint64_t value = 0;
  auto const* const end = argument.data() + argument.size();
  auto const result = std::from_chars(argument.data() + prefix.size(), end, value);
  return result.ec == std::errc() && result.ptr == end ? std::optional(value) : std::nullopt;
}

}  // namespace

int main(int count, char** arguments) {
  using namespace kvferry::test;
  if (count == 3 && std::string_view(arguments[1]) == "--peer") return serveCommands(arguments[2]);

  testing::InitGoogleTest(&count, arguments);
  for (int i = 1; i < count; ++i) {
    if (auto const seconds = valueOf(arguments[i], "--soak-seconds=")) {
      soakOptions.duration = std::chrono::seconds(*seconds);
    } else if (auto const seed = valueOf(arguments[i], "--soak-seed=")) {
      soakOptions.seed = *seed;
    } else if (auto const percent = valueOf(arguments[i], "--soak-cpu-percent=")) {
      soakOptions.cpuPercent = *percent;
    } else {
      std::cerr << "Beyond GoogleTest's options, this program takes --soak-seconds=N, --soak-seed=N and "
                   "--soak-cpu-percent=N.\n";
      return 2;
    }
  }
  return RUN_ALL_TESTS();
}
