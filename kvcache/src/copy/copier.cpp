#include <thread>

#include "copy/copiers.hpp"
#include "copy/gpu/device.hpp"

namespace kvferry::detail {

using namespace kvcache;

std::unique_ptr<Copier> Copier::create(Memory executor, Tables tables) {
  return executor.isCuda() ? makeCudaCopier(executor, tables) : makeCpuCopier(instructionSets().back());
}

Bytes Copier::bytesOnGpu(Tables tables) {
  return gpu::kHeaderBytes + gpu::kTables * (tables == Tables::Long    ? 3_MiB
                                             : tables == Tables::Batch ? 512_KiB
                                                                       : 128_KiB);
}

Copier::Done Copier::complete(Copy const& copy, unsigned maxSms) {
  add(copy, 0, maxSms);
  flush();
  for (;;) {
    if (auto const done = poll()) return *done;
    std::this_thread::yield();
  }
}

}  // namespace kvferry::detail
