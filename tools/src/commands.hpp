#pragma once

#include <array>

#include "cli/command.hpp"
#include "kvferry/transceiver_options.hpp"

namespace kvferry::tools {

// Each is defined in NAME_command.cpp.
void declareCertificate(Command& command);
void declareDoctor(Command& command);
void declarePlan(Command& command);
void declareServe(Command& command);
void declareSize(Command& command);
void declareStatus(Command& command);

/// The options of `serve` that decide how a cache travels, which `bench` and `replay` take too.
void declarePathOptions(Command& command, TransceiverOptions& options);

/// In the order of `kvferry --help`.
inline constexpr std::array kOperatorCommands{declareSize,   declarePlan,        declareServe,
                                              declareStatus, declareCertificate, declareDoctor};

}  // namespace kvferry::tools
