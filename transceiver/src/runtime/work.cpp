#include "runtime/work.hpp"

namespace kvferry::detail::transceiver {

bool copyOnCpu(Work& work, Copier& copier, WorkContext const& context) {
  auto& job = work.job;
  auto const stage = job.stage();
  if (!job.access->enter()) {
    job.endCopy();
    return false;
  }
  auto since = Clock::now();
  try {
    job.noteCopied(copier.complete(job.copyOf(stage, context.layout, work.buffer.data)));
  } catch (...) {
    job.access->leave();
    throw;
  }
  bool const madeQuiet = job.access->leave();
  context.recorder.record(job, stage, since);
  job.endCopy();
  return madeQuiet;
}

}  // namespace kvferry::detail::transceiver
