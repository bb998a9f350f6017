#include "http/http_server.hpp"

#include <poll.h>

#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/core/read_size.hpp>
#include <boost/beast/http/buffer_body.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/write.hpp>
#include <limits>
#include <list>
#include <sstream>

#include "http/request_header.hpp"
#include "http/stream.hpp"
#include "kvferry/detail/socket.hpp"
#include "tls/server_tls.hpp"

namespace kvferry::server {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using AsioError = boost::system::error_code;
using Socket = asio::basic_stream_socket<asio::generic::stream_protocol, asio::io_context::executor_type>;

constexpr Bytes kMaxHeaderBytes = 16_KiB;
constexpr Bytes kMaxBufferedBytes = 256_MiB;  ///< All the bodies that are being read whole.
constexpr Bytes kReadBytes = 64_KiB;
constexpr Duration kKeepAlive = std::chrono::minutes(5);
constexpr Duration kLongestDiscard = std::chrono::minutes(5);
constexpr Duration kAcceptPause = std::chrono::milliseconds(50);
constexpr int kAcceptsAtOnce = 32;

/// Connections beyond the limit on requests, so that probes and refusals always get through.
constexpr std::size_t kSpareConnections = 256;

class Connection;

}  // namespace

/// Connections can outlive the server, until the reactor is destroyed.
struct HttpServer::Shared {
  Options options;
  std::size_t connections = 0;
  std::size_t requests = 0;
  Bytes bufferedBytes = 0;
  std::list<Connection*> idle;  ///< With no request in flight, oldest first. They make way for new connections.
};

namespace {

/// Only its pending step owns a connection, so it closes when a step ends without starting another.
class Connection final : public Exchange, public std::enable_shared_from_this<Connection> {
 public:
  Connection(Reactor& reactor, std::shared_ptr<HttpServer::Shared> shared, detail::FileDescriptor socket)
      : reactor_(reactor),
        shared_(std::move(shared)),
        socket_(reactor.context().get_executor()),
        stream_(socket.get()),
        fromLoopback_(detail::isLoopback(detail::remoteHostOf(socket.get()))) {
    socket_.assign({AF_UNSPEC, IPPROTO_TCP}, socket.get());
    socket.release();
    ++shared_->connections;
    idlePlace_ = shared_->idle.insert(shared_->idle.end(), this);
  }

  ~Connection() override { close(); }

  void close() {
    if (!socket_.is_open()) return;
    endRequest();
    shared_->idle.erase(*idlePlace_);
    --shared_->connections;
    stream_ = HttpStream();
    AsioError ignored;
    static_cast<void>(socket_.close(ignored));
  }

  void start() {
    closeAfter(shared_->options.timeout);
    resume(POLLIN, [this] {
      awaitInput([this](bool) {
        if (shared_->options.tls && stream_.opensWithTls()) stream_.startTls(shared_->options.tls->accept());
        awaitRequest(shared_->options.timeout);
      });
    });
  }

  Request const& request() const override { return request_; }

  void readBody(Bytes limit, std::function<void(std::string_view)> then) override {
    auto const least = std::max<Bytes>(request_.length.value_or(0), body_.size());
    if (least > limit) refuse(413, ErrorCode::InvalidArgument, "the body is larger than {}", formatBytes(limit));
    if (parser_->is_done()) return then(body_);
    if (least > kSmallBodyBytes && shared_->bufferedBytes > kMaxBufferedBytes)
      refuse(503, ErrorCode::Busy, "too many large requests are arriving");

    auto const size = body_.size();
    resizeBody(size + std::min(kReadBytes, request_.length.value_or(std::max<Bytes>(size, kSmallBodyBytes))));
    readPiece(std::as_writable_bytes(std::span(body_)).subspan(size), [this, limit, size, then](std::size_t count) {
      resizeBody(size + count);
      readBody(limit, then);
    });
  }

  void readPiece(std::span<std::byte> piece, std::function<void(std::size_t)> then) override {
    if (parser_->is_done()) return then(0);
    if (std::exchange(expectsContinue_, false)) {
      constexpr std::string_view kContinue = "HTTP/1.1 100 Continue\r\n\r\n";
      return write(std::as_bytes(std::span(kContinue)), [this, piece, then] { readPiece(piece, then); });
    }
    buffer_.reserve(std::min<std::size_t>(piece.size(), kReadBytes));
    parser_->get().body().data = piece.data();
    parser_->get().body().size = piece.size();
    read([this, piece, then = std::move(then)] { then(piece.size() - parser_->get().body().size); });
  }

  void respond(Response response) override {
    if (!socket_.is_open()) return;
    writeHeader(response, response.body.size());
    if (!headOnly_) output_ += response.body;
    write(std::as_bytes(std::span(output_)), [this] { finish(); });
  }

  void respondInPieces(std::string_view contentType, std::optional<Bytes> length, Task then) override {
    unsent_ = length;
    writeHeader({.contentType = contentType}, length);
    write(std::as_bytes(std::span(output_)), [this, then] { headOnly_ || unsent_ == 0 ? finish() : then(); });
  }

  void writePiece(std::span<std::byte const> piece, Task then) override {
    if (unsent_) *unsent_ -= piece.size();
    write(piece, [this, then] { unsent_ == 0 ? finish() : then(); });
  }

  void endPieces() override { stream_.endOutput(); }

  void onHangUp(Task then) override {
    resume(0, [this, then] {
      awaitInput([this, then](bool more) {
        // More bytes are the next request, unless this response is the connection's last.
        if (!more || responding_) then();
      });
    });
  }

  void guard(Task const& step) override {
    try {
      step();
    } catch (Error const& error) {
      fail(error);
    } catch (std::bad_alloc const&) {
      fail(Error(ErrorCode::OutOfMemory, "the server is out of host memory"));
    } catch (std::exception const& error) {
      fail(Error(ErrorCode::Internal, error.what()));
    }
  }

 private:
  void fail(Error const& error) { responding_ ? close() : respond(shared_->options.describe(error)); }

  /// Runs `step` once the socket has what the stream `awaits` or, for 0, after the reactor's other work. It is dropped
  /// if the connection closes or a response begins first.
  void resume(short awaits, Task step) {
    auto run = [self = shared_from_this(), epoch = epoch_, step = std::move(step)](AsioError = {}) {
      if (self->socket_.is_open() && epoch == self->epoch_) self->guard(step);
    };
    if (awaits == 0) return reactor_.post(std::move(run));
    socket_.async_wait(awaits == POLLIN ? Socket::wait_read : Socket::wait_write, std::move(run));
  }

  /// Tells whether there is more input, or its end has come.
  void awaitInput(std::function<void(bool more)> const& then) {
    auto const progress = stream_.peek();
    if (progress.awaits == 0) return then(!progress.ended());
    resume(progress.awaits, [this, then] { awaitInput(then); });
  }

  void awaitRequest(Duration limit) {
    if (buffer_.size() > 0) return readHeader();
    buffer_.shrink_to_fit();
    closeAfter(limit);
    awaitInput([this](bool more) { more ? readHeader() : close(); });
  }

  void readHeader() {
    parser_.emplace();
    parser_->header_limit(kMaxHeaderBytes);
    parser_->body_limit(std::numeric_limits<std::uint64_t>::max());
    headerBytes_ = 0;
    framed_ = false;
    buffer_.reserve(4_KiB);
    read([this] { beginRequest(); });
  }

  void beginRequest() {
    auto const& header = parser_->get();
    headOnly_ = header.method() == http::verb::head;
    expectsContinue_ = header.version() >= 11 && !header[http::field::expect].empty();
    request_ = requestFrom(header);
    framed_ = true;
    request_.encrypted = stream_.tls() != nullptr;
    request_.fromLoopback = fromLoopback_;
    shared_->idle.erase(*std::exchange(idlePlace_, std::nullopt));
    request_.overLimit = ++shared_->requests > shared_->options.maxRequests;
    shared_->options.handle(shared_from_this());
  }

  void endRequest() {
    resizeBody(0);
    body_.shrink_to_fit();
    if (idlePlace_) return;
    --shared_->requests;
    idlePlace_ = shared_->idle.insert(shared_->idle.end(), this);
  }

  void resizeBody(std::size_t size) {
    auto const before = body_.size();
    body_.resize(size);
    shared_->bufferedBytes += size - before;
  }

  /// Reads the header or, after it, the piece of the body that the parser has been given.
  void read(Task then) {
    deadline_ = reactor_.after(shared_->options.timeout, [this] {
      guard([this] {
        refuse(408, ErrorCode::Timeout, "the request stalled for {}", formatDuration(shared_->options.timeout));
      });
    });
    resume(0, [this, then = std::move(then)] { readRest(then); });
  }

  /// It takes from the socket once in a turn, so that a fast sender cannot keep the reactor to itself.
  void readRest(Task const& then) {
    if (!parseBuffer()) {
      if (buffer_.size() == buffer_.max_size()) {
        refuse(431, ErrorCode::InvalidArgument, "a chunk's extension or trailer is too large");
      }
      auto const space = buffer_.prepare(boost::beast::read_size(buffer_, kReadBytes));
      auto const progress = stream_.read({static_cast<std::byte*>(space.data()), space.size()});
      if (progress.ended()) refuse(400, ErrorCode::InvalidArgument, "the connection ended before the HTTP request did");
      buffer_.commit(progress.bytes);
      if (progress.bytes == 0 || !parseBuffer()) return resume(progress.awaits, [this, then] { readRest(then); });
    }
    deadline_.reset();
    then();
  }

  /// Whether what read() was asked for is complete.
  bool parseBuffer() {
    auto const complete = [this] {
      return framed_ ? parser_->is_done() || parser_->get().body().size == 0 : parser_->is_header_done();
    };
    while (!complete() && buffer_.size() > 0) {
      AsioError error;
      auto const count = parser_->put(buffer_.data(), error);
      buffer_.consume(count);
      // Beast's own limit does not count the fields that came in earlier reads.
      if (!framed_) headerBytes_ += count;
      if (error == http::error::header_limit || headerBytes_ > kMaxHeaderBytes) {
        refuse(431, ErrorCode::InvalidArgument, "the header is larger than {}", formatBytes(kMaxHeaderBytes));
      }
      if (error == http::error::need_more) break;
      if (error && error != http::error::need_buffer) {
        refuse(400, ErrorCode::InvalidArgument, "the request is not valid HTTP/1.1: {}", error.message());
      }
    }
    return complete();
  }

  void writeHeader(Response const& response, std::optional<Bytes> length) {
    responding_ = true;
    ++epoch_;
    AsioError ignored;
    static_cast<void>(socket_.cancel(ignored));
    // Unless the whole request has been read, what follows on the connection may be its body.
    keepAlive_ = length && framed_ && parser_->is_done() && parser_->get().keep_alive();

    http::response_header<> header;
    header.result(static_cast<unsigned>(response.status));
    header.set(http::field::content_type, std::string(response.contentType));
    header.set(http::field::connection, keepAlive_ ? "keep-alive" : "close");
    if (length) header.set(http::field::content_length, std::to_string(*length));
    for (auto const& [name, value] : response.headers) header.set(std::string(name), value);
    std::ostringstream text;
    text << header;
    output_ = std::move(text).str();
  }

  void write(std::span<std::byte const> bytes, Task const& then) {
    closeAfter(shared_->options.timeout);
    writeRest(bytes, then);
  }

  void writeRest(std::span<std::byte const> bytes, Task const& then) {
    while (!bytes.empty()) {
      auto const progress = stream_.write(bytes);
      if (progress.ended()) return close();
      if (progress.awaits != 0) return resume(progress.awaits, [this, bytes, then] { writeRest(bytes, then); });
      bytes = bytes.subspan(progress.bytes);
    }
    deadline_.reset();
    resume(0, then);
  }

  void finish() {
    endRequest();
    output_.clear();
    output_.shrink_to_fit();
    responding_ = headOnly_ = false;
    if (keepAlive_) return awaitRequest(kKeepAlive);
    stream_.endOutput();
    closeAfter(shared_->options.timeout);
    discardInput(Clock::now() + kLongestDiscard);
  }

  /// Closing with input unread would reset the connection, and many clients read no answer until they have sent all.
  void discardInput(TimePoint until) {
    auto const progress = stream_.discard();
    if (progress.ended() || Clock::now() > until) return close();
    if (progress.bytes > 0) closeAfter(shared_->options.timeout);
    resume(progress.awaits, [this, until] { discardInput(until); });
  }

  void closeAfter(Duration limit) {
    deadline_ = reactor_.after(limit, [this] { close(); });
  }

  Reactor& reactor_;
  std::shared_ptr<HttpServer::Shared> shared_;
  Socket socket_;
  HttpStream stream_;
  bool fromLoopback_;
  Subscription deadline_;
  std::optional<std::list<Connection*>::iterator> idlePlace_;  ///< Empty while a request is in flight.

  boost::beast::flat_buffer buffer_{kReadBytes};
  std::optional<http::request_parser<http::buffer_body>> parser_;
  Request request_;
  std::string body_;
  std::string output_;
  std::optional<Bytes> unsent_;
  std::uint64_t epoch_ = 0;  ///< Counts responses, so that the steps of a request end when it is answered.
  Bytes headerBytes_ = 0;
  bool framed_ = false;  ///< The header has come, and leaves no doubt where the body ends.
  bool expectsContinue_ = false;
  bool headOnly_ = false;
  bool responding_ = false;
  bool keepAlive_ = false;
};

}  // namespace

HttpServer::HttpServer(Reactor& reactor, detail::Listener const& listener, Options options)
    : reactor_(reactor), listener_(listener), shared_(std::make_shared<Shared>()) {
  shared_->options = std::move(options);
  startAccepting();
}

void HttpServer::startAccepting() {
  try {
    accepting_ = reactor_.watch(listener_.fd(), [this] { acceptSome(); });
  } catch (std::exception const&) {
    pauseAccepting();
  }
}

void HttpServer::pauseAccepting() {
  accepting_ = reactor_.after(kAcceptPause, [this] { startAccepting(); });
}

std::size_t HttpServer::requestsInFlight() const { return shared_->requests; }

void HttpServer::acceptSome() {
  auto& idle = shared_->idle;
  for (int i = 0; i < kAcceptsAtOnce; ++i) {
    // With no room, a client waits in the listener's queue, which is kinder than a reset.
    bool const full = shared_->connections >= shared_->options.maxRequests + kSpareConnections;
    if (full && idle.empty()) return pauseAccepting();
    auto accepted = listener_.accept();
    // Linux reports a lack of descriptors even if nobody is waiting, which is known only for the first.
    if (accepted.error != 0 && i == 0) idle.empty() ? pauseAccepting() : idle.front()->close();
    if (!accepted.socket) return;
    if (full) idle.front()->close();
    std::make_shared<Connection>(reactor_, shared_, std::move(accepted.socket))->start();
  }
}

}  // namespace kvferry::server
