#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kvferry/units.hpp"

namespace kvferry {

using BlockId = std::int32_t;

/// Stands for a block that has left a window.
inline constexpr BlockId kNoBlock = -1;

inline constexpr std::size_t kMaxSaltBytes = 1024;

/// A SHA-256 value.
using TokenDigest = std::array<std::uint8_t, 32>;

/// The blocks of one group, in token order. Under CP they hold this rank's tokens only, packed.
/// Entries whose tokens do not move (a skipped prefix, tokens outside a window) are never looked at.
struct BlockTable {
  std::vector<BlockId> ids;
  std::uint32_t firstBlock = 0;  ///< The position of ids[0] in the request, for a table that omits leading blocks.
  Tokens tokens = 0;             ///< For a Cross group, the tokens of its input. Other groups ignore it.
};

/// Keeps blocks from being reused for as long as it lives. It may be called and destroyed on kvferry's threads.
class BlockPin {
 public:
  virtual ~BlockPin() = default;

  /// Every sender has vouched for Blocks::tokenDigest and Blocks::inputKey, so these blocks may serve other requests
  /// with the same prefix. Called just before fetched(), or never.
  virtual void vouched() noexcept {}

  /// A fetch into these blocks has succeeded. Called before its outcome can be seen.
  virtual void fetched() noexcept {}

  /// Asked by an offer. If false, it leaves out Blocks::tokenDigest, because a fetch that nobody vouched for has filled
  /// the blocks since they were described.
  virtual bool mayVouch() const noexcept { return true; }
};

/// One request's cache on one rank.
struct Blocks {
  Tokens tokens = 0;               ///< The whole request's, on every rank.
  std::vector<BlockTable> tables;  ///< One for each of the spec's groups.

  /// Leading tokens that these blocks hold already. A fetch never writes to them.
  Tokens cachedTokens = 0;

  /// The tenant or adapter. A fetch fails unless its salt equals the offer's.
  std::string salt;

  /// Any number of the caller's, such as hashTokens(). A fetch fails if both sides give one and they differ. It catches
  /// accidents only, and vouches for nothing: see `tokenDigest`.
  std::optional<std::uint64_t> tokenHash;

  /// A transfer keeps this until just before its outcome.
  std::shared_ptr<BlockPin> pin;

  /// digestTokens() of the token ids. A fetch fails if both sides give one and they differ. Only if both give it is the
  /// fetch vouched for, and fit to be reused as a prefix.
  std::optional<TokenDigest> tokenDigest;

  /// Whatever else the cache depends on, such as a digest of images. A fetch fails unless its key equals the offer's.
  std::string inputKey;
};

}  // namespace kvferry
