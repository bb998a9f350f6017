#pragma once

#include <yaml-cpp/node/node.h>

#include <string>

namespace kvferry::tools {

/// The map that a server's YAML file holds, in bounded time and memory. Throws InvalidArgument, naming the file and,
/// where there is one, the line.
YAML::Node readConfigFile(std::string const& path);

}  // namespace kvferry::tools
