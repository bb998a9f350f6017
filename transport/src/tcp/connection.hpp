#pragma once

#include <sys/uio.h>

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "tcp/framing.hpp"
#include "tcp/session.hpp"

namespace kvferry::detail::transport::tcp {

/// One end of a channel on one lane, whose thread alone uses it. Each call on its socket copies and returns, so the
/// kernel never holds a slot or a borrowed block.
class DataConnection {
 public:
  /// The socket's events go to `epoll`, edge-triggered, with this object's address. A lane's connections share
  /// `scratch`.
  DataConnection(std::shared_ptr<TcpSession> session, unsigned lane, int epoll, Completions& completions,
                 std::vector<std::byte>& scratch)
      : session_(std::move(session)), lane_(lane), epoll_(epoll), completions_(completions), scratch_(scratch) {}
  DataConnection(DataConnection const&) = delete;
  DataConnection& operator=(DataConnection const&) = delete;

  void send(std::uint64_t tag, WireBuffer const& buffer, Bytes bytes, WireCompletion& done);
  void receive(std::uint64_t tag, WireBuffer const& buffer, WireCompletion& done);

  void onEvents(std::uint32_t events);

  /// Makes at most one read or write, so that connections take turns. Returns whether anything happened.
  bool advance();

  /// When advance() must be called, if no event comes first.
  std::optional<TimePoint> due() const { return loss_ ? std::optional(loss_->reportAt) : std::nullopt; }

  /// Once the channel has ended and every operation has been failed.
  bool finished() const { return finished_; }

  /// For a transport that is being destroyed.
  void abandon();

 private:
  struct Send {
    ChunkHeader header;
    std::byte* data = nullptr;
    WireCompletion* done = nullptr;
    bool borrows = false;  ///< The slot does not hold it.
    bool servesGpu = false;
    Bytes shown = 0;  ///< What has passed through onPiece, and so may be sent.
  };

  struct Loss {
    Error error;
    TimePoint reportAt;
  };

  bool work();
  bool takeSocket();
  bool writePreface();
  bool write();
  static void showPiece(Send& send);
  bool read();
  void addVectors(WireCompletion::Runs runs, Bytes skipped);

  /// For what a call on the socket returned. It clears `ready` if that would have blocked.
  bool succeeded(ssize_t result, bool& ready);
  void lose(std::string_view why);
  void closeSocket();

  std::shared_ptr<TcpSession> const session_;
  unsigned const lane_;
  int const epoll_;
  Completions& completions_;
  std::vector<std::byte>& scratch_;

  FileDescriptor socket_;
  bool readable_ = true;
  bool writable_ = true;
  bool connected_ = false;  ///< The preface has been written, or read.
  std::optional<Loss> loss_;
  bool finished_ = false;

  std::deque<Send> sends_;
  Bytes written_ = 0;  ///< Of the first, with its header.
  std::vector<iovec> vectors_;
  ChunkReader reader_{completions_};
};

}  // namespace kvferry::detail::transport::tcp
