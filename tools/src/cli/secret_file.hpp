#pragma once

#include <cstdlib>
#include <string>

#include "kvferry/detail/control.hpp"

namespace kvferry::tools {

/// Puts --secret-file, if it was given, where transceivers, clients and child processes look, in place of the
/// variables. Call it before any thread starts. Throws for secrets that cannot be used, wherever they come from.
inline void useSecretFile(std::string const& path) {
  if (!path.empty()) {
    ::unsetenv("KVFERRY_SECRET");
    ::setenv("KVFERRY_SECRET_FILE", path.c_str(), 1);
  }
  detail::secretsFromEnvironment();
}

}  // namespace kvferry::tools
