#include <thread>

#include "copy/copiers.hpp"

namespace kvferry::detail {

std::unique_ptr<Copier> Copier::create(Memory executor) {
  return executor.isCuda() ? makeCudaCopier(executor) : makeCpuCopier(instructionSets().back());
}

std::uint64_t Copier::run(Copy const& copy, unsigned maxSms) {
  add(copy, 0, maxSms);
  flush();
  for (;;) {
    if (auto const done = poll()) return done->checksum;
    std::this_thread::yield();
  }
}

}  // namespace kvferry::detail
