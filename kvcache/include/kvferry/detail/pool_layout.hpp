#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "kvferry/detail/sharing.hpp"
#include "kvferry/layout.hpp"

namespace kvferry::detail {

/// The orders in which engines keep a cache, for B blocks of N tokens and H heads. Tiles are head-major in all of them.
enum class MemoryOrder {
  TokenMajor,             ///< "token-major": [B,N,H,cell] for each layer and part.
  HeadMajor,              ///< "head-major": [B,H,N,cell] for each layer and part.
  PartsInBlock,           ///< "parts-in-block": [B,part,N,H,cell] for each layer.
  PartsInBlockHeadMajor,  ///< "parts-in-block-head-major": [B,part,H,N,cell] for each layer.
  PartsInCell,            ///< "parts-in-cell": [B,H,N,K then V] for each layer, where the parts have equal heads.
  LayersInBlock,          ///< "layers-in-block": [B,layer,part,H,N,cell].
  Padded,                 ///< "padded": as PartsInBlock, with unused bytes after each block.
};

/// The names of the orders above.
inline constexpr std::array<std::string_view, 7> kMemoryOrders{
    "token-major",   "head-major",      "parts-in-block", "parts-in-block-head-major",
    "parts-in-cell", "layers-in-block", "padded"};

std::string_view toString(MemoryOrder order) noexcept;

/// Throws InvalidArgument, listing the names.
MemoryOrder parseMemoryOrder(std::string_view name);

struct PoolShape {
  MemoryOrder order = MemoryOrder::TokenMajor;
  std::uint32_t blockSize = 16;       ///< In tokens, for every group but State ones, which have 1.
  std::vector<std::uint32_t> blocks;  ///< For each of the spec's groups.
};

/// The least block size from `tokens` up that splits no group's cells. Throws InvalidArgument if it is absurd.
std::uint32_t blockSizeFrom(CacheSpec const& spec, std::uint32_t tokens);

/// The size of a rank's pool. Each array in it starts on a multiple of 256 bytes. Throws InvalidArgument.
Bytes poolBytes(CacheSpec const& spec, Topology const& topology, Rank rank, PoolShape const& shape);

/// The validated layout, with no owner, of a pool in the poolBytes() bytes at `base`.
Layout layOutPool(CacheSpec const& spec, Topology const& topology, Rank rank, PoolShape const& shape, Memory memory,
                  void* base);

/// The block table that a rank needs for a group of a request.
struct TableShape {
  std::uint32_t entries = 0;
  Range unused;  ///< The entries between the sink tokens and the window, which may be kNoBlock.

  std::uint32_t blocks() const { return entries - unused.size(); }
};

/// `tokens` is the request's, or for a Cross group its input's. Throws InvalidArgument for more than 2^30. `blockSize`
/// is in tokens too, even for a pooled group.
TableShape tableShape(GroupSpec const& group, Topology const& topology, Rank rank, std::uint32_t blockSize,
                      Tokens tokens);

/// The bytes that each region spans, for each group in turn.
std::vector<Extent> extentsOf(Layout const& layout);

/// Exports a layout's memory, with its spec, topology and strides in the manifest. Throws as Export::create does.
std::unique_ptr<Export> exportLayout(Layout const& layout, std::string const& socketDir = {});

struct ImportedLayout {
  Layout layout;  ///< At this process's addresses, validated, and inside the mapping, which `owner` holds.
  bool onAnotherGpu = false;
};

/// Throws as Import::open does.
ImportedLayout importLayout(std::string_view reference, Import::Options const& options);

}  // namespace kvferry::detail
