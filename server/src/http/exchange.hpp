#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "http/reactor.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::server {

/// An error whose HTTP status is not the usual one for its code.
class HttpError : public Error {
 public:
  HttpError(int status, Error const& error) : Error(error), status_(status) {}
  int status() const { return status_; }

 private:
  int status_;
};

template <class... Args>
[[noreturn]] void refuse(int status, ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  throw HttpError(status, detail::makeError(code, format, std::forward<Args>(args)...));
}

/// A body up to this size costs no more than a header, so it is never queued or refused for the sake of others.
inline constexpr Bytes kSmallBodyBytes = 4_KiB;

struct Request {
  std::string method;  ///< HEAD appears as GET.
  std::string target;
  std::string host;
  std::string authorization;
  std::string idempotencyKey;
  bool fromWebPage = false;
  std::optional<Bytes> length;  ///< Of the body. Empty if it is chunked.
  bool encrypted = false;
  bool fromLoopback = false;
  bool overLimit = false;  ///< Too many other requests are in flight.
};

struct Response {
  std::string body;
  int status = 200;
  std::string_view contentType = "application/json";
  std::vector<std::pair<std::string_view, std::string>> headers;  ///< Never a client's text.
};

/// One request and its response, on the reactor's thread. It must not be used after the response is complete.
///
/// One operation is pending at a time. If the client stalls, vanishes or breaks the protocol, it is told so where that
/// is possible, and the continuation is destroyed without being called. What a continuation throws is the response.
class Exchange {
 public:
  virtual ~Exchange() = default;

  virtual Request const& request() const = 0;

  /// The whole body, which lives until the response. Refuses one of more than `limit` bytes.
  virtual void readBody(Bytes limit, std::function<void(std::string_view)> then) = 0;

  /// Fills `piece`, unless the body ends first.
  virtual void readPiece(std::span<std::byte> piece, std::function<void(std::size_t count)> then) = 0;

  virtual void respond(Response response) = 0;

  /// Sends the header. With no length, the response lasts as long as the connection.
  virtual void respondInPieces(std::string_view contentType, std::optional<Bytes> length, Task then) = 0;

  /// `piece` must live as long as `then`, which is not called after the last byte of a known length.
  virtual void writePiece(std::span<std::byte const> piece, Task then) = 0;

  /// Ends a response of unknown length. The client's hang-up still follows.
  virtual void endPieces() = 0;

  /// Calls `then` if the client closes its side before respond() is called.
  virtual void onHangUp(Task then) = 0;

  /// Runs `step`, and responds with what it throws, or closes the connection if the response has begun.
  virtual void guard(Task const& step) = 0;
};

using ExchangePtr = std::shared_ptr<Exchange>;

}  // namespace kvferry::server
