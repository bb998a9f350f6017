#include "tcp/connection.hpp"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <system_error>

#include "channel/cpu_cache.hpp"
#include "kvferry/detail/check.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::transport::tcp {
namespace {

/// A peer that closes says why on the control connection, which gets this long to be heard first.
constexpr Duration kWaitForTheCause = std::chrono::milliseconds(200);

/// The kernel copies several times as fast from and to a core's own cache as from and to memory. So a slot moves in
/// pieces that fit there.
constexpr Bytes kPieceBytes = 512_KiB;

iovec vectorOf(std::span<std::byte const> bytes) { return {const_cast<std::byte*>(bytes.data()), bytes.size()}; }

/// Memory that is borrowed for one call on a socket.
class Loan {
 public:
  Loan(WireCompletion* lender, Bytes bytes)
      : lender_(lender), runs_(lender != nullptr ? lender->borrow(bytes) : WireCompletion::Runs()) {}
  Loan(Loan const&) = delete;
  Loan& operator=(Loan const&) = delete;
  ~Loan() {
    if (!runs_.empty()) lender_->giveBack();
  }

  WireCompletion::Runs runs() const { return runs_; }

 private:
  WireCompletion* lender_;
  WireCompletion::Runs runs_;
};

}  // namespace

void DataConnection::addVectors(WireCompletion::Runs runs, Bytes skipped) {
  for (auto const run : runs) {
    if (skipped < run.size()) vectors_.push_back(vectorOf(run.subspan(skipped)));
    skipped -= std::min<Bytes>(skipped, run.size());
  }
}

void DataConnection::send(std::uint64_t tag, WireBuffer const& buffer, Bytes bytes, WireCompletion& done) {
  KVFERRY_CHECK(bytes <= buffer.capacity && !buffer.memory.isCuda());
  if (session_->ended()) return completions_.fail(done, session_->error());
  sends_.push_back({ChunkHeader::of(tag, bytes), buffer.data, &done, bytes != 0 && done.lends(), buffer.servesGpu});
  advance();  // The chunk was just packed, so it is still in this core's cache.
}

void DataConnection::receive(std::uint64_t tag, WireBuffer const& buffer, WireCompletion& done) {
  KVFERRY_CHECK(!buffer.memory.isCuda());
  if (session_->ended()) return completions_.fail(done, session_->error());
  try {
    reader_.post(tag, buffer, done);
  } catch (Error const& error) {
    session_->fail(error);
  }
}

void DataConnection::onEvents(std::uint32_t events) {
  constexpr std::uint32_t kEnded = EPOLLERR | EPOLLHUP;
  readable_ |= (events & (EPOLLIN | kEnded)) != 0;
  writable_ |= (events & (EPOLLOUT | kEnded)) != 0;
}

bool DataConnection::advance() {
  if (finished_) return false;
  try {
    if (!session_->ended()) return work();
  } catch (Error const& error) {
    session_->fail(error);
  }
  closeSocket();
  reader_.failReceives(session_->error());
  for (; !sends_.empty(); sends_.pop_front()) completions_.fail(*sends_.front().done, session_->error());
  finished_ = true;
  return true;
}

bool DataConnection::work() {
  if (loss_ && Clock::now() >= loss_->reportAt) throw Error(loss_->error);
  if (loss_ || (!socket_ && !takeSocket())) return false;
  if (!connected_) return writePreface();
  // A sending end reads too, to notice the end of the connection.
  bool const wrote = write();
  return (!loss_ && read()) || wrote;
}

bool DataConnection::takeSocket() {
  socket_ = session_->takeSocket(lane_);
  if (!socket_) return false;
  epoll_event event{.events = EPOLLIN | EPOLLOUT | EPOLLET, .data = {.ptr = this}};
  if (::epoll_ctl(epoll_, EPOLL_CTL_ADD, socket_.get(), &event) != 0) failSystem("cannot watch a data connection");
  connected_ = session_->end() == Channel::End::Sending;
  return true;
}

bool DataConnection::writePreface() {
  auto const* const token = session_->token();
  if (token == nullptr || !writable_) return false;
  DataPreface const preface{.token = *token, .lane = lane_};
  auto const count = ::send(socket_.get(), &preface, sizeof preface, MSG_NOSIGNAL);
  if (!succeeded(count, writable_)) return false;
  if (count != sizeof preface) fail(ErrorCode::Unreachable, "a new data connection has no room for its preface");
  connected_ = true;
  session_->laneWrotePreface();
  return true;
}

void DataConnection::showPiece(Send& send) {
  std::span const piece(send.data + send.shown, std::min(send.header.bytes - send.shown, kPieceBytes));
  if (send.servesGpu) prefetch(piece);
  send.done->onPiece(piece, send.header.bytes);
  send.shown += piece.size();
}

bool DataConnection::write() {
  if (sends_.empty() || !writable_) return false;
  auto& send = sends_.front();
  Loan const loan(send.borrows ? send.done : nullptr, send.header.bytes);
  if (send.borrows && loan.runs().empty()) send = {ChunkHeader::of(send.header.tag, 0), nullptr, send.done};
  auto const ofHeader = std::min<Bytes>(written_, sizeof send.header);
  if (!send.borrows && send.shown == written_ - ofHeader && send.shown != send.header.bytes) showPiece(send);
  std::span const slot(send.data, send.shown);
  vectors_.assign({vectorOf(std::as_bytes(std::span(&send.header, 1)).subspan(ofHeader))});
  addVectors(send.borrows ? loan.runs() : std::span(&slot, 1), written_ - ofHeader);
  msghdr const message{.msg_iov = vectors_.data(), .msg_iovlen = vectors_.size()};
  auto const count = ::sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
  if (!succeeded(count, writable_)) return false;
  written_ += static_cast<Bytes>(count);
  if (std::exchange(send.borrows, false)) {
    // A chunk that has begun must end, even if its blocks are taken back meanwhile. So the rest moves to the slot.
    auto offset = written_ - std::min<Bytes>(written_, sizeof send.header);
    send.shown = send.header.bytes;
    vectors_.clear();
    addVectors(loan.runs(), offset);
    for (auto const& [data, size] : vectors_) std::memcpy(send.data + std::exchange(offset, offset + size), data, size);
  }
  if (written_ == sizeof send.header + send.header.bytes) {
    completions_.succeed(*send.done, send.header.bytes);
    sends_.pop_front();
    written_ = 0;
  }
  return true;
}

bool DataConnection::read() {
  auto const [chunk, header] = reader_.space();
  if (!readable_ || header.empty()) return false;
  auto const filling = reader_.filling();
  Loan const loan(filling.done, filling.size);
  auto piece = loan.runs().empty() ? chunk.first(std::min(chunk.size(), kPieceBytes)) : std::span<std::byte>();
  if (filling.servesGpu) {
    scratch_.resize(kPieceBytes);
    piece = std::span(scratch_).first(piece.size());
  }
  vectors_.assign({vectorOf(piece)});
  addVectors(loan.runs(), filling.arrived);
  if (piece.empty() || piece.size() == chunk.size()) vectors_.push_back(vectorOf(header));
  msghdr message{.msg_iov = vectors_.data(), .msg_iovlen = vectors_.size()};
  auto const count = ::recvmsg(socket_.get(), &message, 0);
  if (count == 0) lose("the peer closed it");
  if (count == 0 || !succeeded(count, readable_)) return false;
  if (session_->end() == Channel::End::Sending) fail(ErrorCode::Protocol, "the receiver wrote to a data connection");
  if (!piece.empty()) {
    piece = piece.first(std::min(piece.size(), static_cast<std::size_t>(count)));
    filling.done->onPiece(piece, filling.size);
    if (filling.servesGpu) copyUncached(chunk.data(), piece.data(), piece.size());
  }
  reader_.received(static_cast<std::size_t>(count));
  return true;
}

bool DataConnection::succeeded(ssize_t result, bool& ready) {
  if (result >= 0) {
    session_->bytesMoved.fetch_add(static_cast<Bytes>(result), std::memory_order_relaxed);
  } else if (errno == EAGAIN) {
    ready = false;
  } else {
    lose(std::generic_category().message(errno));
  }
  return result >= 0;
}

void DataConnection::lose(std::string_view why) {
  loss_ = {connected_ ? makeError(ErrorCode::PeerLost, "lost a data connection: {}", why)
                      : makeError(ErrorCode::Unreachable, "cannot open a data connection: {}", why),
           Clock::now() + kWaitForTheCause};
}

void DataConnection::abandon() {
  session_->abandon();
  closeSocket();
}

/// With a reset, so that chunks which nobody wants any more do not take up the link. A forked child may hold a copy of
/// the descriptor, so closing it is not enough to end either the connection or its events.
void DataConnection::closeSocket() {
  if (!socket_) return;
  ::epoll_ctl(epoll_, EPOLL_CTL_DEL, socket_.get(), nullptr);
  linger const reset{.l_onoff = 1, .l_linger = 0};
  ::setsockopt(socket_.get(), SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
  ::shutdown(socket_.get(), SHUT_RDWR);
  socket_ = {};
}

}  // namespace kvferry::detail::transport::tcp
