#pragma once

#include <cstddef>
#include <cstdint>

#include "kvferry/units.hpp"

namespace kvferry::detail::kvcache {

/// The key that marks a file from CacheSpec::toJson(), and holds its version.
inline constexpr char const* kSpecVersionKey = "kvferry_spec";

// Far above any real model. They bound what a peer's spec can make this process allocate or loop over.
inline constexpr std::uint32_t kMaxLayers = 4096;
inline constexpr std::uint32_t kMaxHeads = 65536;
inline constexpr std::uint32_t kMaxHeadSize = 65536;  ///< In elements.
inline constexpr std::uint32_t kMaxCellBytes = 1_GiB;
inline constexpr Bytes kMaxEntryBytes = 1024_GiB;  ///< All groups' cells for one token.
inline constexpr Tokens kMaxWindow = Tokens{1} << 40U;
inline constexpr std::uint32_t kMaxTokensPerCell = 65536;
inline constexpr std::size_t kMaxGroups = 256;
inline constexpr std::size_t kMaxParts = 32;
inline constexpr std::size_t kMaxNameLength = 256;
inline constexpr std::size_t kMaxIdentityEntries = 256;
inline constexpr Bytes kMaxJsonBytes = 16_MiB;

}  // namespace kvferry::detail::kvcache
