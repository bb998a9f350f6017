// The kvferry program: the benchmarks' commands, and those of tools/.

#include "bench/bench.hpp"
#include "commands.hpp"
#include "replay/replay.hpp"

int main(int argc, char** argv) {
  using namespace kvferry;
  std::vector<tools::Declare> commands{benchmarks::declareBench, benchmarks::declareReplay};
  for (auto const declare : tools::kOperatorCommands) commands.push_back(declare);
  return tools::runCommandLine(commands, {argv + (argc > 0 ? 1 : 0), argv + argc});
}
