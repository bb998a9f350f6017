#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "kvferry/detail/transport.hpp"
#include "kvferry/transceiver_options.hpp"

namespace kvferry::detail::transceiver {

enum class SlotMemory { Host, Gpu, Either };

/// All that the transceiver knows of a transport.
struct StagedPath {
  Path path = Path::Auto;
  std::string_view protocol;  ///< Its name in the greeting. Two nodes need the same one.
  SlotMemory slots = SlotMemory::Host;
  bool registersSlots = true;  ///< With a NIC or for CUDA IPC, which a CudaMemPool's memory may not allow.

  /// Defaults that replace those chosen from the machine.
  std::optional<unsigned> lanes;
  std::optional<Bytes> chunkBytes;
  std::optional<std::size_t> window;

  std::unique_ptr<Transport> (*create)(Transport::Options const&, UcxOptions) = nullptr;
};

/// The row that `path` asks for, or that Auto falls back to. Null for Direct.
StagedPath const* stagedPathFor(Path path);

}  // namespace kvferry::detail::transceiver
