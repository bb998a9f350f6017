#include "transceiver/sim/network.hpp"

#include "transceiver/sim/process.hpp"

namespace kvferry::sim {
namespace {

using enum Connection::End;

Connection::End opposite(Connection::End end) { return end == Receiver ? Sender : Receiver; }

Error lostError() { return {ErrorCode::PeerLost, "the connection was lost"}; }

}  // namespace

ConnectionId Network::dial(Process& from, std::string const& address) {
  auto& connection = connections_.emplace_back();
  connection.id = connections_.size();
  connection.from = &from.host();
  if (deployment_.hasSecret)
    connection.cipher =
        std::make_unique<detail::ChunkCipher>(detail::ChunkCipher::Secret{static_cast<std::uint8_t>(connection.id)});
  connection.to = &*std::ranges::find(deployment_.hosts, address, &Host::address);
  connection.sides[Receiver] = {.process = &from, .open = true};

  world_.after(latency(), [this, &connection, &from] {
    auto* const listener = connection.to->process;
    if (!listener->isAlive() || listener->isSuspended() || !from.isAlive()) {
      from.after(listener->isAlive() ? deployment_.peerTimeout : latency(), [&] {
        connection.sides[Receiver].open = false;
        from.machine().onClosed(connection.id, {ErrorCode::Unreachable, "nobody answers there"});
      });
      return;
    }
    connection.sides[Sender] = {.process = listener, .open = true};
    deliver(connection, Sender, [&connection, listener] { listener->machine().onAccepted(connection.id); });
    deliver(connection, Receiver, [&] { from.machine().onDialled(connection.id); });
  });
  return connection.id;
}

void Network::deliver(Connection& connection, Connection::End to, World::Event event) {
  auto& side = connection.sides[to];
  if (side.process == nullptr) return;
  side.lastArrival = std::max({side.lastArrival, world_.now() + latency(), connection.stalledUntil});
  side.process->after(side.lastArrival - world_.now(), [&side, event = std::move(event)] {
    if (side.open) event();
  });
}

void Network::hangUp(Connection& connection, Connection::End to) {
  deliver(connection, to, [&connection, to] {
    auto const& side = connection.sides[to];
    side.process->machine().onClosed(connection.id, lostError());
    require(!side.open, "a connection that was lost was not closed");
  });
}

void Network::send(Process& from, ConnectionId id, detail::wire::Message const& message) {
  auto& connection = at(id);
  auto const end = connection.endOf(from);
  auto* const peer = connection.sides[opposite(end)].process;
  if (!connection.sides[end].open || connection.severed) return;
  require(peer != nullptr, "a frame was sent before the connection was up");
  if (!peer->isAlive() && connection.to->process->isAlive() && connection.from->process->isAlive()) {
    hangUp(connection, end);  // The peer's machine is back, and resets what it does not know.
    return;
  }
  deliver(connection, opposite(end), [&connection, peer, message] {
    if (!connection.severed) peer->onFrame(connection.id, message);
  });
}

void Network::close(Process& from, ConnectionId id) {
  auto& connection = at(id);
  auto const end = connection.endOf(from);
  auto& side = connection.sides[end];
  if (std::exchange(side.open, false) && !connection.severed) hangUp(connection, opposite(end));
  for (auto const& [tag, job] : std::exchange(side.waiting, {})) from.onWireDone(*job, 0, lostError());
}

void Network::map(Process& receiver, ConnectionId id) {
  receiver.after(latency(), [this, &receiver, id] {
    auto& connection = at(id);
    auto const& sender = *connection.sides[Sender].process;
    if (!sender.isAlive()) {
      world_.note("mapping outlived its sender");
      receiver.machine().onMapFailed(id, std::string(kExporterHasDied));
      return;
    }
    if (world_.dice.oneIn(4)) {
      world_.note("mapping failed");
      receiver.machine().onMapFailed(id, "it is on another host");
      return;
    }
    auto mapping = std::make_shared<detail::transceiver::Mapping const>(
        detail::transceiver::Mapping{.layout = sender.pool().layout(),
                                     .link = Link::SharedMemory,
                                     .pieceBytes = receiver.host().chunkBytes,
                                     .lanes = receiver.host().lanes,
                                     .sliceTokens = world_.dice.among<Tokens>({0, 0, 1, 4}),
                                     .board = sender.board()});
    connection.mapping = mapping;
    receiver.machine().onMapped(id, std::move(mapping));
  });
}

void Network::openChannel(Process& process, ConnectionId id, Carrier carrier) {
  auto& connection = at(id);
  connection.link = carrier == Carrier::UcxWithoutTcp ? Link::Rdma : Link::Tcp;
  if (connection.link == Link::Rdma && process.host().rdmaFails) {
    world_.note("RDMA failed");
    process.after(latency(),
                  [&process, id] { process.machine().onChannelFailed(id, {ErrorCode::Unreachable, "no route"}); });
  } else if (connection.endOf(process) == Sender) {
    send(process, id, detail::wire::Signal{"hello"});
  }
}

void Network::signalChannel(Process& process, ConnectionId id) {
  auto const link = at(id).link;
  if (link == Link::Rdma && process.host().rdmaFails) return;
  if (at(id).endOf(process) == Receiver) send(process, id, detail::wire::Signal{"welcome"});
  process.after(latency(), [&process, id, link] {
    process.machine().onChannelReady(id, {.link = link, .holdsEarlyChunks = link == Link::Tcp});
  });
}

void Network::transmit(Process& process, Job& job) {
  auto& connection = at(job.connection);
  auto const end = connection.endOf(process);
  auto& side = connection.sides[end];
  if (!side.open) {
    process.onWireDone(job, 0, lostError());
    return;
  }
  require(side.waiting.emplace(job.tag, &job).second, "the tag {} was used twice", job.tag);
  if (end == Receiver) {
    match(connection, job.tag);
    return;
  }
  auto const trusts = [&](Host const* host) { return std::ranges::count(host->trusted, connection.link) != 0; };
  bool const mayGoInClear = !deployment_.hasSecret || (trusts(connection.from) && trusts(connection.to));
  require(job.wireBytes == 0 ||
              job.wireBytes == process.packedBytes(job) + (mayGoInClear ? 0 : detail::ChunkCipher::kOverhead),
          "a chunk is in clear where it must not be, or the reverse");
  auto& linkFreeAt = process.host().linkFreeAt;
  linkFreeAt = std::max(linkFreeAt, world_.now()) + deployment_.byteTime * static_cast<Duration::rep>(job.wireBytes);
  auto const arrival = std::max({linkFreeAt, connection.stalledUntil, connection.dataStalledUntil}) + latency();
  world_.at(arrival, [this, &connection, tag = job.tag] {
    connection.arrived.insert(tag);
    match(connection, tag);
  });
}

void Network::match(Connection& connection, std::uint64_t tag) {
  auto& [receiver, sender] = connection.sides;
  if (connection.severed || !connection.arrived.contains(tag) || !receiver.waiting.contains(tag) ||
      !sender.waiting.contains(tag)) {
    return;
  }
  if (receiver.process->isSuspended()) {
    receiver.process->after({}, [this, &connection, tag] { match(connection, tag); });
    return;
  }
  auto& sent = *sender.waiting.extract(tag).mapped();
  auto& received = *receiver.waiting.extract(tag).mapped();
  std::vector<std::byte> chunk;
  if (sent.wireBytes != 0) {
    auto const slot = sender.process->slot(*sent.slot).first(sent.wireBytes);
    chunk.assign(slot.begin(), slot.end());
    damage(connection, chunk, received.checksum || received.encrypted || received.isProbe);
  }
  auto const slot = receiver.process->slot(*received.slot);
  require(chunk.size() <= slot.size(), "a chunk of {} bytes came for a slot of {}", chunk.size(), slot.size());
  std::ranges::copy(chunk, slot.begin());
  receiver.process->onWireDone(received, chunk.size(), std::nullopt);
  sender.process->onWireDone(sent, chunk.size(), std::nullopt);
}

void Network::damage(Connection& connection, std::vector<std::byte>& chunk, bool isChecked) {
  auto& dice = world_.dice;
  auto previous = std::exchange(connection.lastChunk, chunk);
  if (!world_.stormy || !dice.oneIn(isChecked ? 15 : 100)) return;
  blame(connection);
  if (!isChecked || dice.oneIn(4)) {
    world_.note("chunk cut short");
    chunk.resize(dice.between(1, chunk.size() - 1));
  } else if (!previous.empty() && dice.oneIn(2)) {
    world_.note("chunk repeated");
    previous.resize(chunk.size());
    chunk = previous;
  } else {
    world_.note("bit flipped");
    auto& byte = dice.of(chunk);
    byte ^= std::byte{1} << dice.between(0, 7);
  }
}

void Network::onKilled(Process& process, bool silently) {
  for (auto& connection : connections_) {
    for (auto const end : {Receiver, Sender}) {
      auto& side = connection.sides[end];
      if (side.process != &process) continue;
      side.waiting.clear();
      if (std::exchange(side.open, false) && !silently && !connection.severed) hangUp(connection, opposite(end));
    }
  }
}

TimePoint Network::strike() {
  auto& dice = world_.dice;
  auto const now = world_.now();
  if (connections_.empty()) return now;
  auto& connection = dice.of(connections_);
  if (!connection.sides[Receiver].open || !connection.sides[Sender].open) return now;
  blame(connection);
  auto const subject = fmt::format("{} to {}", connection.from->address, connection.to->address);
  auto const until = now + dice.upTo(dice.among<Duration>({3ms, 30ms, 400ms}));

  switch (dice.between(0, 4)) {
    case 0:
      world_.note("connection stalled", subject);
      return connection.stalledUntil = std::max(connection.stalledUntil, until);
    case 1:
      world_.note("data stalled", subject);
      return connection.dataStalledUntil = std::max(connection.dataStalledUntil, until);
    case 2:
      world_.note("connection reset", subject);
      connection.severed = true;
      hangUp(connection, Receiver);
      hangUp(connection, Sender);
      return now;
    case 3:
      world_.note("connection went silent", subject);
      connection.severed = true;
      return now + 2 * deployment_.peerTimeout;
    default:
      world_.note("channel failed", subject);
      auto* const process = dice.of(connection.sides).process;
      process->after({}, [process, id = connection.id] { process->machine().onChannelFailed(id, lostError()); });
      return now;
  }
}

}  // namespace kvferry::sim
