#pragma once

#include <memory>
#include <vector>

#include "kvferry/detail/copy.hpp"

namespace kvferry::detail::kvcache {

enum class InstructionSet { Portable, Avx2, Avx512 };

/// Those that this CPU has, the fastest last.
std::vector<InstructionSet> instructionSets();

std::unique_ptr<Copier> makeCpuCopier(InstructionSet instructions);
std::unique_ptr<Copier> makeCudaCopier(Memory gpu, Copier::Tables tables);

}  // namespace kvferry::detail::kvcache
