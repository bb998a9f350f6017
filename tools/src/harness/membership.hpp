#pragma once

#include <functional>
#include <string>

#include "kvferry/detail/launcher.hpp"

/// How the processes of a job start, find each other and end.
namespace kvferry::tools {

class Mailbox;

struct JobOptions {
  unsigned size = 0;
  std::string rendezvous;  ///< HOST:PORT on rank 0's host. Needed only for a job on several hosts.
  bool insecure = false;
};

/// Whether this process will be rank 0.
bool willLead();

/// Throws InvalidArgument if the launcher's ranks, or this host, do not fit the job.
void checkLaunch(JobOptions const& options);

/// Joins the job, runs `body` and leaves. If any rank throws or dies, rank 0 prints the cause and all exit.
void runAsMember(JobOptions const& options, std::function<void(Mailbox&, detail::LauncherRank const&)> const& body);

}  // namespace kvferry::tools
