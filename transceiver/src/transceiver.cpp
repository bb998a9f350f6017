#include "kvferry/transceiver.hpp"

#include <future>

#include "kvferry/detail/fail.hpp"
#include "runtime/node.hpp"

namespace kvferry {

using detail::fail;
using detail::transceiver::Machine;
using detail::transceiver::Node;

TransferKind Transfer::kind() const { return state_->access->kind; }

Ticket const& Transfer::ticket() const& { return state_->ticket; }

std::optional<Outcome> Transfer::wait(Duration timeout) const {
  if (state_->bytesStartedByCall == 0 || state_->ended) return state_->table->wait(*state_, timeout);
  auto const called = Clock::now();
  if (auto const node = state_->node.lock()) node->help(*state_, timeout);
  return state_->table->wait(*state_, timeout - std::min(timeout, Clock::now() - called));
}

std::shared_ptr<void> Transfer::watch(std::function<void()> onEnd) const {
  return state_->table->watch(state_, std::move(onEnd));
}

void Transfer::release() const {
  if (kind() != TransferKind::Offer) fail(ErrorCode::InvalidArgument, "'{}' is not an offer", state_->ticket.id);
  if (auto const node = state_->node.lock()) {
    node->runtime().post([access = state_->access](Machine& machine) { machine.releaseOffer(*access); });
  }
}

void Transfer::cancel() const {
  auto const node = state_->node.lock();
  if (!node || state_->ended) return;
  // Closing the access here keeps a lane from starting a copy while the control thread is still on its way.
  auto& runtime = node->runtime();
  state_->access->close();
  runtime.post([access = state_->access](Machine& machine) { machine.cancel(*access); });
}

void Transfer::markReady(ReadyOptions options) const {
  if (!state_->streaming) fail(ErrorCode::InvalidArgument, "'{}' is not a streaming offer", state_->ticket.id);
  if (auto const node = state_->node.lock()) node->markReady(*state_, std::move(options));
}

bool Transfer::waitForLayer(std::uint32_t layer, Duration timeout) const {
  if (kind() != TransferKind::Fetch) fail(ErrorCode::InvalidArgument, "'{}' is not a fetch", state_->ticket.id);
  if (!state_->layers.contains(layer)) {
    fail(ErrorCode::InvalidArgument, "layer {} is not on this rank, which has layers {} to {}", layer,
         state_->layers.begin, state_->layers.end - 1);
  }
  if (auto const node = state_->node.lock(); node && !state_->byLayer.exchange(true)) {
    node->runtime().post([access = state_->access](Machine& machine) { machine.confirmByLayer(*access); });
  }
  return state_->table->waitForLayer(*state_, layer, timeout);
}

Transceiver::Transceiver(Layout layout, TransceiverOptions const& options)
    : node_(std::make_shared<Node>(std::move(layout), options)) {}

Transceiver detail::OwnTransport::transceiver(Layout layout, TransceiverOptions options,
                                              TransportFactory const& factory) {
  options.path = Path::Ucx;
  return Transceiver(std::make_shared<Node>(std::move(layout), options, factory));
}

Transceiver::Transceiver(Transceiver&&) noexcept = default;

Transceiver& Transceiver::operator=(Transceiver&& other) noexcept {
  if (this != &other) {
    close();
    node_ = std::move(other.node_);
  }
  return *this;
}

Transceiver::~Transceiver() { close(); }

Node& Transceiver::node() const {
  if (!node_) fail(ErrorCode::InvalidArgument, "the transceiver was moved from");
  return *node_;
}

Layout const& Transceiver::layout() const { return node().layout(); }

Descriptor const& Transceiver::descriptor() const { return node().runtime().descriptor(); }

std::string const& Transceiver::listenAddress() const { return node().runtime().listenAddress(); }

Transfer Transceiver::offer(std::string id, Blocks blocks, OfferOptions options) {
  return Transfer(node().offer(std::move(id), std::move(blocks), std::move(options)));
}

Transfer Transceiver::fetch(Ticket ticket, Blocks blocks, FetchOptions options) {
  return Transfer(node().fetch(std::move(ticket), std::move(blocks), options));
}

void Transceiver::servePrefixes(PrefixSource source) { node().servePrefixes(std::move(source)); }

Lookup Transceiver::lookup(std::span<TokenId const> tokens, std::vector<Descriptor> ranks,
                           LookupOptions const& options) {
  auto const promise = std::make_shared<std::promise<Lookup>>();
  auto future = promise->get_future();
  lookup(tokens, std::move(ranks), options, [promise](Lookup found) { promise->set_value(std::move(found)); });
  return future.get();
}

void Transceiver::lookup(std::span<TokenId const> tokens, std::vector<Descriptor> ranks, LookupOptions const& options,
                         std::function<void(Lookup)> onEnd) {
  node().lookup(tokens, std::move(ranks), options, std::move(onEnd));
}

void Transceiver::renew(Ticket const& ticket) {
  node().runtime().post([id = ticket.id, plan = node().planOf(ticket)](Machine& machine) { machine.renew(id, plan); });
}

void Transceiver::release(Ticket const& ticket) { node().runtime().release(ticket.id, node().planOf(ticket)); }

std::vector<Outcome> Transceiver::poll(Duration timeout) {
  node().runtime().helpOnce();
  return node().table().poll(timeout);
}

int Transceiver::pollFd() const { return node().table().pollFd(); }

Route Transceiver::probe(std::string const& address, Duration timeout) {
  return node().probe(address, /*measures=*/false, timeout).route;
}

std::optional<double> Transceiver::measure(std::string const& address, Duration timeout) {
  return node().probe(address, /*measures=*/true, timeout).rate;
}

Status Transceiver::status() const {
  Status status;
  node().runtime().describe(status);
  node().table().describe(status);
  return status;
}

std::optional<Error> Transceiver::fault() const { return node().table().fault(); }

std::vector<TraceEvent> Transceiver::takeTrace() { return node().runtime().takeTrace(); }

bool Transceiver::drain(Duration timeout) { return node().drain(timeout); }

void Transceiver::close() noexcept {
  if (node_) node_->close();
}

}  // namespace kvferry
