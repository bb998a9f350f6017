#pragma once

#include "kvferry/detail/launcher.hpp"
#include "kvferry/detail/server.hpp"

namespace kvferry::tools {

/// Takes the launcher's rank, modulo the topology's ranks, and moves every fixed port up by the local rank.
void placeRank(detail::ServerOptions& options, detail::LauncherRank const& launched);

/// The device after `first` by the local rank, unless the launcher shows each rank only its own.
Memory deviceFor(Memory first, detail::LauncherRank const& launched);

}  // namespace kvferry::tools
