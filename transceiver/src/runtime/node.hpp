#pragma once

#include <sys/types.h>

#include <memory>
#include <mutex>

#include "kvferry/transceiver.hpp"
#include "runtime/runtime.hpp"
#include "runtime/transfer_table.hpp"

namespace kvferry::detail::transceiver {

/// A Transceiver's insides. It checks each call on the caller's thread, so that a wrong one throws and starts nothing,
/// and hands the rest to the runtime.
class Node : public std::enable_shared_from_this<Node> {
 public:
  Node(Layout layout, TransceiverOptions const& options, TransportFactory const& ownTransport = {});

  Layout const& layout() const { return *layout_; }
  Runtime& runtime();
  TransferTable& table();

  std::shared_ptr<TransferState> offer(std::string id, Blocks blocks, OfferOptions options);
  std::shared_ptr<TransferState> fetch(Ticket ticket, Blocks blocks, FetchOptions const& options);
  void help(TransferState const& fetch, Duration timeout);
  void markReady(TransferState& offer, ReadyOptions options);

  // In prefixes.cpp.
  void servePrefixes(PrefixSource source);
  void lookup(std::span<TokenId const> tokens, std::vector<Descriptor> ranks, LookupOptions const& options,
              std::function<void(Lookup)> onEnd);

  /// Whom this rank deals with for a ticket.
  FetchPlan planOf(Ticket const& ticket) const;

  RouteFinding probe(std::string const& address, bool measures, Duration timeout);
  bool drain(Duration timeout);
  void close() noexcept;

 private:
  OfferRequest offerOf(wire::Find const& lookup, CachedPrefix prefix);
  void checkRequest(Blocks const& blocks) const;
  std::shared_ptr<TransferState> newTransfer(TransferKind kind, Ticket ticket, Blocks blocks, std::string tag);

  pid_t const process_;
  std::shared_ptr<Layout const> const layout_;
  Range const layers_;
  Duration const lease_;
  Duration const timeout_;
  std::shared_ptr<TransferTable> const table_;
  Runtime runtime_;
  std::once_flag closed_;
};

}  // namespace kvferry::detail::transceiver
