#pragma once

#include <string>

#include "cli/command.hpp"

/// Sources for the options that the command line left unset. Call them from the strongest to the weakest.
namespace kvferry::tools {

/// KVFERRY_CACHE_SIZE sets --cache-size. An empty variable is ignored, and an unknown one only warns.
void applyEnvironment(Command& command);

/// `cache-size` or `cache_size` sets --cache-size. Throws InvalidArgument, naming the line, for an unknown key.
void applyConfigFile(Command& command, std::string const& path);

}  // namespace kvferry::tools
