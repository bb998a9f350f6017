#include <fmt/core.h>

#include <array>
#include <exception>
#include <vector>

#include "benchmarks.hpp"

namespace {

struct Microbenchmark {
  std::string_view name;
  std::string_view summary;
  void (*run)(kvferry::benchmarks::MicrobenchArguments);
};

constexpr std::array kBenchmarks{
    Microbenchmark{"blocks", "Allocating and releasing a block, in a small and a large cache",
                   kvferry::benchmarks::blocks},
    Microbenchmark{"copy", "The copy against a contiguous one: --memory host|cuda, --size 1GiB",
                   kvferry::benchmarks::copy},
    Microbenchmark{"lookup", "Looking up a prefix that a peer on loopback has, at three lengths",
                   kvferry::benchmarks::lookup},
    Microbenchmark{"planning", "Planning a request for 64 ranks on each side, at two lengths",
                   kvferry::benchmarks::planning},
};

}  // namespace

int main(int argc, char** argv) try {
  std::vector<std::string_view> const arguments(argv + 1, argv + argc);
  for (auto const& benchmark : kBenchmarks) {
    if (arguments.empty() || arguments[0] != benchmark.name) continue;
    benchmark.run(std::span(arguments).subspan(1));
    return 0;
  }
  fmt::print(stderr, "Usage: kvferry-microbench NAME\n");
  for (auto const& benchmark : kBenchmarks) fmt::print(stderr, "  {:10}{}\n", benchmark.name, benchmark.summary);
  return 2;
} catch (std::exception const& error) {
  std::fprintf(stderr, "kvferry-microbench: %s\n", error.what());
  return 1;
}
