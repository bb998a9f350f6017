#pragma once

#include <string>
#include <vector>

namespace kvferry::test {

constexpr unsigned kLanes = 2;

/// Runs a transport and its lanes, and obeys the messages on `socket` until it closes. The first answer says whether
/// the transport could be made. `words` are any of "nccl", "socket-nccl", "broken-nccl", "gpu", "tcp", "rendezvous",
/// "garbled-endpoints", "garbled-devices", "listen=HOST" and "ports=RANGE".
void runNode(int socket, std::vector<std::string> const& words);

}  // namespace kvferry::test
