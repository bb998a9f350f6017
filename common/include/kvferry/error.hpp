#pragma once

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

namespace kvferry {

/// Why something failed. The names that toString() gives are stable, and appear on the wire and in the HTTP API.
/// Later releases may add codes, so branch on remedyFor() where that is enough.
enum class ErrorCode {
  InvalidArgument,  ///< The caller passed something that can never work.
  Unsupported,      ///< This build, machine or model cannot do what was asked.
  Mismatch,         ///< The two sides disagree on the model, the topology, the request or a version.
  DuplicateId,      ///< The transfer id is in use, or was used before.
  Unauthenticated,  ///< The peer does not hold the shared secret.
  LinkRefused,      ///< The path or link that the caller demanded is not available to this peer.
  System,           ///< The operating system or a library refused: a port in use, an unreadable file.
  OutOfMemory,      ///< A pool or the device has no room at present.
  Busy,             ///< A limit on pending work was reached.
  Unreachable,      ///< No connection to the peer could be made.
  PeerLost,         ///< The peer closed its connection, or stopped answering.
  Timeout,          ///< The deadline passed.
  Corrupt,          ///< The bytes that arrived failed their checksum or had the wrong length.
  Protocol,         ///< The peer sent something malformed or out of range.
  Cancelled,        ///< Either side cancelled the transfer.
  LeaseExpired,     ///< The offer's lease ran out.
  OfferEnded,       ///< The offer was already fetched or released.
  StaleTicket,      ///< The context rank restarted after it issued the ticket.
  NotFound,         ///< No such sequence or route.
  Closed,           ///< The node is draining or closed.
  DeviceFault,      ///< A GPU failed or stopped making progress.
  Internal,         ///< A bug in kvferry.
};

/// What a scheduler should do about an error.
enum class Remedy {
  Retry,        ///< The same call may succeed later, here or on another node.
  Recompute,    ///< The offered cache is gone: run the prompt again.
  Reconfigure,  ///< Nothing will work until the call or the deployment is corrected.
  Restart,      ///< This process can no longer be trusted with its memory.
};

Remedy remedyFor(ErrorCode code) noexcept;
std::string_view toString(ErrorCode code) noexcept;
std::string_view toString(Remedy remedy) noexcept;
std::optional<ErrorCode> parseErrorCode(std::string_view name) noexcept;

/// Thrown for misuse and start-up problems, and held as a value by the outcome of a failed transfer.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, std::string const& message)
      : std::runtime_error(message), code_(code), message_(std::make_shared<std::string const>(message)) {}
  Error(Error const&) = default;
  Error& operator=(Error const&) = default;

  char const* what() const noexcept override { return message_->c_str(); }
  ErrorCode code() const noexcept { return code_; }
  Remedy remedy() const noexcept { return remedyFor(code_); }

 private:
  ErrorCode code_;

  /// Copies on several threads share the base's text by a count that ThreadSanitizer cannot see. It sees this one.
  std::shared_ptr<std::string const> message_;
};

}  // namespace kvferry
