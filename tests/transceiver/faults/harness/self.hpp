#pragma once

#include "transceiver/faults/harness/commands.hpp"

/// What a peer process can tell of itself, and do to itself.
namespace kvferry::test {

/// Only what the operating system counts.
Vitals ownVitals();

std::string ownListeners();

/// Two processes that have called this cannot open each other's descriptors through /proc, even as root. Call it before
/// starting threads.
void hideSelf();
bool canSee(int pid);

std::string isolateSelf();
bool runIp(std::string const& arguments);

}  // namespace kvferry::test
