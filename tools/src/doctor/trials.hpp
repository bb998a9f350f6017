#pragma once

#include <optional>
#include <string>
#include <vector>

#include "doctor/inventory.hpp"
#include "kvferry/detail/inquiry.hpp"
#include "kvferry/outcome.hpp"
#include "kvferry/transceiver_options.hpp"

namespace kvferry::tools {

/// How the servers are, or would be, started.
struct TrialOptions {
  std::optional<Memory> memory;
  std::optional<Path> path;
  TransceiverOptions transceiver;               ///< For the end that dials a peer, which sets its own address and path.
  Duration timeout = std::chrono::seconds(10);  ///< For each step.
};

/// One attempt to set up a route.
struct Trial {
  Path asked = Path::Auto;
  Memory memory;  ///< The receiver's.
  Route route;
  std::optional<double> rate;  ///< Of test chunks from a peer, in bytes a second.
  std::optional<Error> error;
};

/// Starts two servers for each path, the default one first, moves a small request between them and compares its bytes.
/// The servers inherit this process's environment.
std::vector<Trial> tryLocalPairs(TrialOptions const& options, Inventory const& inventory);

struct PeerCheck {
  std::string address;      ///< Where the peer's transceiver was looked for.
  std::string httpAddress;  ///< What the user gave, if that was the peer's HTTP API.
  std::optional<detail::PeerDescription> description;
  Trial trial;

  /// Why the address that the peer writes in its tickets does not lead to it from here.
  std::string advertisingProblem;

  bool usable() const { return !trial.error && advertisingProblem.empty(); }
};

/// Connects as a generation rank with the peer's own model would, and moves no data. Throws InvalidArgument for a
/// malformed address; any other failure is in the result.
PeerCheck checkPeer(std::string_view address, TrialOptions const& options, Inventory const& inventory);

/// Only asks the peer to describe itself. Throws as checkPeer() does.
PeerCheck askPeer(std::string_view address, Duration timeout);

/// Whether a generation rank could fetch from a context rank, going by what each says of itself.
struct PairCheck {
  enum class Problem { None, NoAnswer, OneProcess, Secret, Cache, Path };

  PeerCheck generation;
  Problem problem = Problem::None;
  std::string cause;

  /// They have no staged path in common, so they work only on one host.
  bool onlyDirect = false;
};

PairCheck checkPair(PeerCheck const& context, PeerCheck generation, Duration timeout);

}  // namespace kvferry::tools
