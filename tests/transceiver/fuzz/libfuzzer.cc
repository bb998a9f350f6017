// libFuzzer's entry points. The target is the one that the program is named after.

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "transceiver/fuzz/targets.hpp"

namespace {

kvferry::fuzz::Target const* target = nullptr;

}  // namespace

/// Writes the target's seeds to the folder beside the program, NAME.corpus.
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** argv) {
  std::filesystem::path const program = (*argv)[0];
  auto const all = kvferry::fuzz::targets();
  auto const named = std::ranges::find(all, program.filename().string(), &kvferry::fuzz::Target::name);
  kvferry::fuzz::require(named != all.end(), "the program is not named after a target");
  target = &*named;

  std::filesystem::path const corpus = program.string() + ".corpus";
  std::filesystem::create_directories(corpus);
  int index = 0;
  for (auto const& seed : target->seeds()) std::ofstream(corpus / ("seed" + std::to_string(index++))) << seed;
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(char const* data, std::size_t size) {
  target->run({data, size});
  return 0;
}
