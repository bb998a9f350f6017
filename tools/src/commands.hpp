#pragma once

#include <array>

#include "cli/command.hpp"

namespace kvferry::tools {

// Each is defined in NAME_command.cpp.
void declareCertificate(Command& command);
void declareDoctor(Command& command);
void declarePlan(Command& command);
void declareServe(Command& command);
void declareSize(Command& command);
void declareStatus(Command& command);

/// In the order of `kvferry --help`.
inline constexpr std::array kOperatorCommands{declareSize,   declarePlan,        declareServe,
                                              declareStatus, declareCertificate, declareDoctor};

}  // namespace kvferry::tools
