#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "kvferry/error.hpp"
#include "kvferry/link.hpp"
#include "kvferry/units.hpp"

namespace kvferry {

/// How bytes get from one pool to another.
enum class Path {
  Auto,    ///< As an option: the first of Direct, Ucx and Tcp that works. In an outcome: none was chosen yet.
  Direct,  ///< The receiver maps the sender's pool and copies from it. For one user on one host.
  Ucx,     ///< Staged, over the best link that UCX finds.
  UcxTcp,  ///< Staged, over UCX restricted to TCP.
  Nccl,    ///< Staged, over NCCL. Both sides must ask for it.
  Tcp,     ///< Staged, over connections to the sender's control port.
};

/// "auto", "direct", "ucx", "ucx-tcp", "nccl" or "tcp". Parsing throws InvalidArgument.
std::string_view toString(Path path) noexcept;
Path parsePath(std::string_view name);

/// The path and link to a peer.
struct Route {
  Path path = Path::Auto;
  Link link = Link::None;
  std::string reason;  ///< Why nothing faster was used. Empty if this is the fastest there is.
  bool encrypted = false;
};

enum class TransferKind { Offer, Fetch };

/// "offer" or "fetch".
std::string_view toString(TransferKind kind) noexcept;

/// How a transfer ended on this rank. From now on its blocks are the caller's again, unless the error is DeviceFault.
struct Outcome {
  std::string id;
  TransferKind kind = TransferKind::Fetch;

  /// Empty if a fetch put the right bytes in its blocks, or if all of an offer's readers fetched or released it.
  /// After a failed fetch, the blocks past the skipped prefix hold nothing of use.
  std::optional<Error> error;

  Route route;             ///< With several peers, the slowest.
  Bytes bytes = 0;         ///< Moved. For an offer, by the fetches that succeeded.
  Bytes skippedBytes = 0;  ///< Not moved, because the receiver had them. For a fetch.
  std::string payload;     ///< For a fetch: that of the highest context rank that it read and that gave one.

  Duration waiting{};  ///< From the call until bytes began to move.
  Duration elapsed{};  ///< From the call until the end.

  /// For a fetch that succeeded: every sender vouched for its Blocks::tokenDigest and Blocks::inputKey. Let the blocks
  /// serve other requests only if this is set.
  bool vouched = false;

  std::string tag;  ///< From the options of the offer or fetch. It tells apart two fetches of one id.

  Bytes wireBytes = 0;  ///< What `bytes` came to after compression.

  bool ok() const { return !error; }
};

}  // namespace kvferry
