#include <CLI/CLI.hpp>
#include <cstdio>

#include "benchmarks.hpp"

int main(int argc, char** argv) try {
  using namespace kvferry;
  CLI::App app("Measures parts of kvferry one at a time.", "kvferry-microbench");
  app.require_subcommand(1);
  app.add_subcommand("blocks", "Allocating and releasing a block, in a small and a large cache")
      ->callback(benchmarks::blocks);
  app.add_subcommand("lookup", "Looking up a prefix that a peer on loopback has, at three lengths")
      ->callback(benchmarks::lookup);
  app.add_subcommand("planning", "Planning a request for 64 ranks on each side, at two lengths")
      ->callback(benchmarks::planning);

  std::string memory = "host";
  std::string size = "1GiB";
  auto* const copy = app.add_subcommand("copy", "The copy against a contiguous one");
  copy->add_option("--memory", memory, "host or cuda")->capture_default_str();
  copy->add_option("--size", size, "A multiple of 8MiB")->capture_default_str();
  copy->callback([&] { benchmarks::copy(Memory(memory), parseBytes(size)); });

  CLI11_PARSE(app, argc, argv);
} catch (std::exception const& error) {
  std::fprintf(stderr, "kvferry-microbench: %s\n", error.what());
  return 1;
}
