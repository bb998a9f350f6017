#pragma once

#include <string>
#include <vector>

#include "harness/member.hpp"
#include "kvferry/status.hpp"

namespace kvferry::tools {

/// Collective. Rank 0 writes every rank's events in the Chrome trace format, which Perfetto reads.
void writeTrace(Member const& member, std::vector<TraceEvent> const& mine, std::string const& file);

}  // namespace kvferry::tools
