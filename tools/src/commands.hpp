#pragma once

#include "cli/command.hpp"

namespace kvferry::tools {

// Each is defined in NAME_command.cpp, and listed in main.cpp.
void declareBench(Command& command);
void declareCertificate(Command& command);
void declareDoctor(Command& command);
void declarePlan(Command& command);
void declareReplay(Command& command);
void declareServe(Command& command);
void declareSize(Command& command);
void declareStatus(Command& command);

}  // namespace kvferry::tools
