#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "kvferry/detail/transport.hpp"
#include "machine/job.hpp"
#include "runtime/recorder.hpp"
#include "runtime/tuning.hpp"

namespace kvferry::detail::transceiver {

/// A job, and what it needs besides the blocks if it is staged. It passes between a lane and the GPU's worker.
struct Work {
  Job job;
  WireBuffer buffer;
  std::shared_ptr<Channel> channel;
  std::shared_ptr<ChunkCipher const> cipher;
};

/// What the lanes and the GPU's worker share.
struct WorkContext {
  Layout const& layout;
  Tuning const& tuning;
  Recorder& recorder;

  /// Takes jobs that are done. Also called with none, when an access has become quiet.
  std::function<void(std::vector<Job>&)> report;

  /// Told an unexpected error, after which that thread has let go of all blocks and does nothing more.
  std::function<void(std::exception_ptr)> fail;

  /// Take a job's next stage, and wake the thread for it.
  std::function<void(Work)> toLane;
  std::function<void(Work)> toGpu;
};

/// Makes the copy of a job's stage on the CPU, unless its access has closed, and moves the job on. Returns whether that
/// made a closed access quiet.
bool copyOnCpu(Work& work, Copier& copier, WorkContext const& context);

}  // namespace kvferry::detail::transceiver
