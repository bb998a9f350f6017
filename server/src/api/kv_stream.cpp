#include "api/kv_stream.hpp"

#include "api/views.hpp"

namespace kvferry::server {

using detail::fail;

KvStream::KvStream(Service& service, PieceCopier& copier, ExchangePtr exchange, EntryPtr entry)
    : service_(service), copier_(copier), exchange_(std::move(exchange)), entry_(std::move(entry)) {}

void KvStream::open(Tokens startToken, Tokens cachedTokens, bool hasCross) {
  auto const& layout = service_.cache().layout();
  cursor_.emplace(layout, *access_->blocks, startToken, cachedTokens, hasCross);
  piece_.resize(std::clamp<Bytes>(cursor_->totalBytes(), 1, ShardCursor::pieceBytes(layout.spec)));
}

void KvStream::upload(Tokens startToken) {
  if (auto const& key = exchange_->request().idempotencyKey; !key.empty() && key == entry_->filledByKey) {
    return exchange_->respond(describeSequence(*entry_));
  }
  access_ = service_.prepareUpload(entry_);
  auto const cached = access_->blocks->cachedTokens;
  if (startToken > cached)
    fail(ErrorCode::InvalidArgument, "start_token is {}, and only {} tokens are cached", startToken, cached);
  open(startToken, cached, entry_->wasReady);
  auto const length = exchange_->request().length;
  if (length && *length != cursor_->totalBytes()) refuseLength(std::to_string(*length));
  service_.beginUpload(entry_, access_);
  readNext();
}

void KvStream::readNext() {
  // After the last piece, one more byte is asked for, since a chunked body may be too long.
  auto const size = cursor_->next(runs_);
  exchange_->readPiece(std::span(piece_).first(std::max<Bytes>(size, 1)),
                       [this, self = shared_from_this(), size](std::size_t count) {
                         received_ += count;
                         if (count != size) refuseLength(count > size ? "more" : std::to_string(received_));
                         if (size == 0) return finishUpload();
                         copyPiece(PieceCopier::Direction::IntoPool, [this] { readNext(); });
                       });
}

void KvStream::finishUpload() {
  requireAccess();
  access_.reset();
  service_.finishUpload(entry_);
  entry_->filledByKey = exchange_->request().idempotencyKey;
  exchange_->respond(describeSequence(*entry_));
}

void KvStream::download(Tokens startToken) {
  if (startToken > entry_->tokens) {
    fail(ErrorCode::InvalidArgument, "start_token is {}, and the sequence has {} tokens", startToken, entry_->tokens);
  }
  access_ = service_.beginDownload(entry_);
  open(startToken, 0, false);
  exchange_->respondInPieces("application/octet-stream", cursor_->totalBytes(),
                             [self = shared_from_this()] { self->writeNext(); });
}

void KvStream::writeNext() {
  auto const size = cursor_->next(runs_);
  copyPiece(PieceCopier::Direction::OutOfPool, [this, size] {
    // A client that has the last byte must find the blocks unpinned.
    if (cursor_->done()) access_.reset();
    exchange_->writePiece(std::span(piece_).first(size), [self = shared_from_this()] { self->writeNext(); });
  });
}

void KvStream::copyPiece(PieceCopier::Direction direction, Task then) {
  requireAccess();
  entry_->lastUsed = Clock::now();
  auto done = [self = shared_from_this(), then = std::move(then)](std::optional<Error> const& failure) {
    if (failure) self->service_.noteFailure(*failure);
    self->exchange_->guard([&] {
      if (failure) throw Error(*failure);
      then();
    });
  };
  copier_.add({direction, access_->blocks, runs_, piece_.data(), std::move(done)});
}

void KvStream::requireAccess() const {
  if (access_->revoked) throw Error(*access_->revoked);
}

void KvStream::refuseLength(std::string_view actual) const {
  fail(ErrorCode::InvalidArgument, "the body must have {} bytes, this rank's shard of the sequence, and it has {}",
       cursor_->totalBytes(), actual);
}

}  // namespace kvferry::server
