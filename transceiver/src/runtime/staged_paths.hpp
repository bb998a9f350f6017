#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "kvferry/detail/transport.hpp"
#include "kvferry/transceiver_options.hpp"
#include "machine/actions.hpp"

namespace kvferry::detail::transceiver {

enum class SlotMemory { Host, Gpu, Either };

/// All that the transceiver knows of a transport.
struct StagedPath {
  enum class Start {
    Always,
    IfPossible,  ///< The node goes on without it, and says why.
    OnDemand,    ///< When a peer has nothing else in common with this node.
  };

  Path option = Path::Auto;  ///< The node has this transport if it was given that path.
  Carrier carrier = Carrier::Tcp;
  std::string_view protocol;  ///< Its name in the greeting. Two nodes need the same one.
  Start start = Start::Always;
  SlotMemory slots = SlotMemory::Host;
  bool registersSlots = true;  ///< With a NIC or for CUDA IPC, which a CudaMemPool's memory may not allow.

  /// Defaults that replace those chosen from the machine.
  std::optional<unsigned> lanes;
  std::optional<Bytes> chunkBytes;

  std::unique_ptr<Transport> (*create)(Transport::Options const&, UcxOptions const&) = nullptr;
};

inline constexpr std::size_t kMostTransports = 3;

/// The rows of one option, which for Direct are none. The first decides the slots and the defaults.
std::span<StagedPath const> stagedPathsFor(Path option);

}  // namespace kvferry::detail::transceiver
