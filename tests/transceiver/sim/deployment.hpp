#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "kvferry/detail/pool_layout.hpp"
#include "kvferry/transceiver_options.hpp"
#include "transceiver/sim/world.hpp"

namespace kvferry::sim {

class Process;

/// One rank's address and configuration, which outlive its processes.
struct Host {
  std::string address;
  Topology topology;
  Rank rank = 0;
  detail::MemoryOrder order{};
  std::uint32_t blockSize = 1;

  Path path = Path::Auto;
  bool exportable = true;
  bool strict = false;  ///< Demands shared memory.
  bool checksum = false;
  bool hasRdma = false;
  bool rdmaFails = false;  ///< Its channels over RDMA never come up.
  std::vector<Link> trusted;
  unsigned lanes = 1;
  unsigned slots = 1;  ///< In each direction.
  Bytes chunkBytes = 0;
  unsigned segmentEntries = 0;
  unsigned boardSlots = 0;
  bool packsAhead = false;  ///< It says that its cache is on a GPU, and so is sent held credits.
  unsigned leastWindow = 1;
  Compression compression = Compression::Off;

  TimePoint linkFreeAt;
  Process* process = nullptr;  ///< The latest, which may be dead.
  bool faulty = false;         ///< A fault has hit it, which excuses the failures of transfers that it takes part in.
};

/// One context node and two generation nodes, of a random model and random topologies.
struct Deployment {
  explicit Deployment(Dice& dice);

  /// The hosts that one request lives on: all of a node's, or under attention DP those of one TP index.
  static std::vector<Host*> place(std::vector<Host*> const& node, Dice& dice);

  CacheSpec spec;
  std::deque<Host> hosts;
  std::vector<Host*> context;
  std::vector<std::vector<Host*>> generation;

  /// Giving up on a copy takes 10 s, so these runs have slow heartbeats.
  bool wedges = false;
  Duration peerTimeout{};
  Duration maxLease = 400ms;
  bool hasSecret = false;

  /// Multiplies the sizes of cells and chunks, and the speed of links. Only large cells fill the codec's tiles.
  unsigned scale = 1;

  /// What one byte takes of a sender's link, which its connections share.
  Duration byteTime{};
};

}  // namespace kvferry::sim
