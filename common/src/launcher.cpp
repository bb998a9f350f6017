#include "kvferry/detail/launcher.hpp"

#include <unistd.h>

#include <array>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/system.hpp"
#include "kvferry/detail/text.hpp"

namespace kvferry::detail {
namespace {

struct Variables {
  char const* launcher;
  char const* rank;
  char const* size;
  char const* localRank;
  char const* localSize;
  std::array<char const*, 2> job;
};

// SLURM_STEP_NUM_TASKS is set by srun alone. SLURM_NTASKS is also set in a batch script, which is not a rank.
constexpr std::array<Variables, 4> kLaunchers{{
    {"torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", {"MASTER_ADDR", "MASTER_PORT"}},
    {"mpirun",
     "OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE",
     {"PMIX_NAMESPACE", "OMPI_MCA_orte_hnp_uri"}},
    {"mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", {}},
    {"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", nullptr, {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
}};

std::optional<unsigned> number(char const* name) {
  auto const text = variable(name);
  if (text.empty()) return std::nullopt;
  if (auto const value = toNumber<unsigned>(text)) return value;
  fail(ErrorCode::InvalidArgument, "the launcher's variable {} is '{}', which is not a number", name, printable(text));
}

}  // namespace

std::optional<LauncherRank> launcherRank() {
  for (auto const& names : kLaunchers) {
    if (variable(names.rank).empty() || variable(names.size).empty() || variable(names.localRank).empty()) continue;
    LauncherRank found{.launcher = names.launcher,
                       .rank = *number(names.rank),
                       .size = *number(names.size),
                       .localRank = *number(names.localRank),
                       .localSize = number(names.localSize),
                       .job = fmt::format("{}/{}", variable(names.job[0]), variable(names.job[1]))};
    if (found.rank >= found.size) {
      fail(ErrorCode::InvalidArgument, "{} is {}, but {} is {}", names.rank, found.rank, names.size, found.size);
    }
    // MPICH names no job, but one host's ranks are children of one proxy.
    if (found.job == "/") found.job = fmt::format("parent {}", ::getppid());
    return found;
  }
  return std::nullopt;
}

}  // namespace kvferry::detail
