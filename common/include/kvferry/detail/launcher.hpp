#pragma once

#include <optional>
#include <string>

/// What kvferry's executables take from their environment. The library itself uses none of this.
namespace kvferry::detail {

/// This process's place in a job that a launcher started.
struct LauncherRank {
  std::string launcher;  ///< "torchrun", "mpirun" or "srun".
  unsigned rank = 0;
  unsigned size = 1;
  unsigned localRank = 0;             ///< Among the job's ranks on this host.
  std::optional<unsigned> localSize;  ///< Where the launcher tells.
  std::string job;                    ///< The same on all ranks of a job, and different between concurrent jobs.
};

/// Reads the variables of torchrun, Open MPI, MPICH and Slurm, in that order, since each may run inside the next.
/// Empty with no launcher. Throws InvalidArgument for values that are not numbers or do not fit together.
std::optional<LauncherRank> launcherRank();

}  // namespace kvferry::detail
