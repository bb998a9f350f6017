#pragma once

#include "http/exchange.hpp"
#include "service/piece_copier.hpp"
#include "service/service.hpp"

namespace kvferry::server {

/// One PUT or GET of a sequence's bytes, a bounded piece at a time. Only its pending step owns it, so it lets go of the
/// blocks however the exchange ends.
class KvStream : public std::enable_shared_from_this<KvStream> {
 public:
  KvStream(Service& service, PieceCopier& copier, ExchangePtr exchange, EntryPtr entry);

  /// Both throw for what can be refused before the body.
  void upload(Tokens startToken);
  void download(Tokens startToken);

 private:
  void open(Tokens startToken, Tokens cachedTokens, bool hasCross);
  void readNext();
  void finishUpload();
  void writeNext();
  void copyPiece(PieceCopier::Direction direction, Task then);
  void requireAccess() const;
  [[noreturn]] void refuseLength(std::string_view actual) const;

  Service& service_;
  PieceCopier& copier_;
  ExchangePtr exchange_;
  EntryPtr entry_;
  std::shared_ptr<BodyAccess> access_;
  std::optional<ShardCursor> cursor_;
  std::vector<ShardCursor::Run> runs_;
  std::vector<std::byte> piece_;
  Bytes received_ = 0;
};

}  // namespace kvferry::server
