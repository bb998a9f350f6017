#include "http/http_server.hpp"

#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/buffer_body.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/write.hpp>
#include <limits>
#include <list>
#include <sstream>

namespace kvferry::server {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using AsioError = boost::system::error_code;
using Socket = asio::basic_stream_socket<asio::generic::stream_protocol, asio::io_context::executor_type>;

constexpr Bytes kMaxHeaderBytes = 16_KiB;
constexpr Bytes kMaxBodyBytes = 16_MiB;
constexpr Bytes kMaxBufferedBytes = 256_MiB;  ///< All the bodies that are being read whole.
constexpr Bytes kReadBytes = 64_KiB;
constexpr Duration kKeepAlive = std::chrono::minutes(5);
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

class Connection final : public Exchange, public std::enable_shared_from_this<Connection> {
 public:
  Connection(Reactor& reactor, std::shared_ptr<HttpServer::Shared> shared, detail::FileDescriptor socket)
      : reactor_(reactor), shared_(std::move(shared)), socket_(reactor.context().get_executor()) {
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
    AsioError ignored;
    static_cast<void>(socket_.close(ignored));
  }

  void awaitRequest(Duration limit) {
    if (buffer_.size() > 0) return readHeader();
    buffer_.shrink_to_fit();
    expireAfter(limit);
    socket_.async_wait(Socket::wait_read, [self = shared_from_this()](AsioError error) {
      if (!error && !self->timedOut_) self->readHeader();
    });
  }

  Request const& request() const override { return request_; }

  void readBody(std::function<void(std::string_view)> then) override {
    if (std::max<Bytes>(request_.length.value_or(0), body_.size()) > kMaxBodyBytes) {
      refuse(413, ErrorCode::InvalidArgument, "the body is larger than {}", formatBytes(kMaxBodyBytes));
    }
    if (parser_->is_done()) return then(body_);
    if (shared_->bufferedBytes > kMaxBufferedBytes)
      refuse(503, ErrorCode::Busy, "too many large requests are arriving");

    auto const size = body_.size();
    resizeBody(size + std::min(kReadBytes, request_.length.value_or(kReadBytes)));
    readPiece(std::as_writable_bytes(std::span(body_)).subspan(size), [this, size, then](std::size_t count) {
      resizeBody(size + count);
      readBody(then);
    });
  }

  void readPiece(std::span<std::byte> piece, std::function<void(std::size_t)> then) override {
    if (parser_->is_done()) return then(0);
    if (std::exchange(expectsContinue_, false)) {
      return write(asio::buffer(std::string_view("HTTP/1.1 100 Continue\r\n\r\n")),
                   [this, piece, then] { readPiece(piece, then); });
    }
    buffer_.reserve(std::min<std::size_t>(piece.size(), kReadBytes));
    parser_->get().body().data = piece.data();
    parser_->get().body().size = piece.size();
    read(true, [this, piece, then = std::move(then)] { then(piece.size() - parser_->get().body().size); });
  }

  void respond(Response response) override {
    if (!socket_.is_open()) return;
    writeHeader(response, response.body.size());
    if (!headOnly_) output_ += response.body;
    write(asio::buffer(output_), [this] { finish(); });
  }

  void respondInPieces(std::string_view contentType, std::optional<Bytes> length, Task then) override {
    unsent_ = length;
    writeHeader({.contentType = contentType}, length);
    write(asio::buffer(output_), [this, then] { headOnly_ || unsent_ == 0 ? finish() : then(); });
  }

  void writePiece(std::span<std::byte const> piece, Task then) override {
    if (unsent_) *unsent_ -= piece.size();
    write(asio::buffer(piece.data(), piece.size()), [this, then] { unsent_ == 0 ? finish() : then(); });
  }

  void endPieces() override { shutDown(Socket::shutdown_send); }

  void onHangUp(Task then) override {
    socket_.async_wait(Socket::wait_read, [self = shared_from_this(), epoch = epoch_, then](AsioError) {
      if (epoch != self->epoch_) return;
      char next = 0;
      auto const count = ::recv(self->socket_.native_handle(), &next, 1, MSG_PEEK | MSG_DONTWAIT);
      if (count < 0 && errno == EAGAIN) return self->onHangUp(then);
      // More bytes are the next request, unless this response is the connection's last.
      if (count <= 0 || self->responding_) self->guard(then);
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

  void readHeader() {
    parser_.emplace();
    parser_->header_limit(kMaxHeaderBytes);
    parser_->body_limit(std::numeric_limits<std::uint64_t>::max());
    buffer_.reserve(4_KiB);
    read(false, [this] { beginRequest(); });
  }

  void beginRequest() {
    shared_->idle.erase(*std::exchange(idlePlace_, std::nullopt));
    auto const& header = parser_->get();
    headOnly_ = header.method() == http::verb::head;
    expectsContinue_ = header.version() >= 11 && boost::beast::iequals(header[http::field::expect], "100-continue");
    request_ = {.method = headOnly_ ? "GET" : std::string(header.method_string()),
                .target = std::string(header.target()),
                .authorization = std::string(header[http::field::authorization]),
                .idempotencyKey = std::string(header["Idempotency-Key"]),
                .fromWebPage = header.count(http::field::origin) != 0,
                .overLimit = ++shared_->requests > shared_->options.maxRequests};
    if (!parser_->chunked()) request_.length = parser_->content_length().value_or(0);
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

  void read(bool body, Task then) {
    expireAfter(shared_->options.timeout);
    auto done = [self = shared_from_this(), then = std::move(then)](AsioError error, std::size_t) {
      self->deadline_.reset();
      if (!self->socket_.is_open()) return;
      self->guard([&] {
        if (self->timedOut_ || (error && error != http::error::need_buffer)) return self->readFailed(error);
        then();
      });
    };
    body ? http::async_read(socket_, buffer_, *parser_, std::move(done))
         : http::async_read_header(socket_, buffer_, *parser_, std::move(done));
  }

  void readFailed(AsioError error) {
    if (timedOut_) {
      refuse(408, ErrorCode::Timeout, "the request stalled for {}", formatDuration(shared_->options.timeout));
    }
    if (error == http::error::header_limit) {
      refuse(431, ErrorCode::InvalidArgument, "the header is larger than {}", formatBytes(kMaxHeaderBytes));
    }
    if (error == http::error::end_of_stream || error.category() != AsioError(http::error::bad_method).category()) {
      return close();
    }
    refuse(400, ErrorCode::InvalidArgument, "the request is not valid HTTP/1.1: {}", error.message());
  }

  void writeHeader(Response const& response, std::optional<Bytes> length) {
    responding_ = true;
    ++epoch_;
    AsioError ignored;
    static_cast<void>(socket_.cancel(ignored));
    keepAlive_ = length && !timedOut_ && parser_->is_done() && parser_->get().keep_alive();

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

  void write(asio::const_buffer bytes, Task then) {
    deadline_ = reactor_.after(shared_->options.timeout, [this] { close(); });
    asio::async_write(socket_, bytes,
                      [self = shared_from_this(), then = std::move(then)](AsioError error, std::size_t) {
                        self->deadline_.reset();
                        error || !self->socket_.is_open() ? self->close() : self->guard(then);
                      });
  }

  void finish() {
    endRequest();
    output_.clear();
    output_.shrink_to_fit();
    responding_ = headOnly_ = false;
    if (keepAlive_) return awaitRequest(kKeepAlive);
    shutDown(Socket::shutdown_send);
    deadline_ = reactor_.after(shared_->options.timeout, [this] { close(); });
    discardInput();
  }

  /// Closing with input unread would reset the connection, and many clients read no answer until they have sent all.
  void discardInput() {
    buffer_.clear();
    socket_.async_read_some(buffer_.prepare(kReadBytes), [self = shared_from_this()](AsioError error, std::size_t) {
      if (!error) self->discardInput();
    });
  }

  /// Ends the pending read, and leaves the socket able to send a 408.
  void expireAfter(Duration limit) {
    deadline_ = reactor_.after(limit, [this] {
      timedOut_ = true;
      shutDown(Socket::shutdown_receive);
      AsioError ignored;
      static_cast<void>(socket_.cancel(ignored));
    });
  }

  void shutDown(Socket::shutdown_type direction) {
    AsioError ignored;
    static_cast<void>(socket_.shutdown(direction, ignored));
  }

  Reactor& reactor_;
  std::shared_ptr<HttpServer::Shared> shared_;
  Socket socket_;
  Subscription deadline_;
  std::optional<std::list<Connection*>::iterator> idlePlace_;  ///< Empty while a request is in flight.

  boost::beast::flat_buffer buffer_{2 * kReadBytes};
  std::optional<http::request_parser<http::buffer_body>> parser_;
  Request request_;
  std::string body_;
  std::string output_;
  std::optional<Bytes> unsent_;
  std::uint64_t epoch_ = 0;  ///< Counts responses, so that a watch for a hang-up ends with its request.
  bool expectsContinue_ = false;
  bool headOnly_ = false;
  bool responding_ = false;
  bool keepAlive_ = false;
  bool timedOut_ = false;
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
    auto accepted = listener_.accept();
    // Linux reports a lack of descriptors even if nobody is waiting, which is known only for the first.
    if (accepted.error != 0 && i == 0) idle.empty() ? pauseAccepting() : idle.front()->close();
    if (!accepted.socket) return;
    if (shared_->connections >= shared_->options.maxRequests + kSpareConnections) {
      if (idle.empty()) continue;
      idle.front()->close();
    }
    std::make_shared<Connection>(reactor_, shared_, std::move(accepted.socket))->awaitRequest(shared_->options.timeout);
  }
}

}  // namespace kvferry::server
