#include "transceiver/protocol/mock_peer.hpp"

#include <future>
#include <nlohmann/json.hpp>

#include "machine/handshake.hpp"
#include "support/expect.hpp"

namespace kvferry::test {
namespace {

using detail::ConnectionId;
using nlohmann::json;

void addFields(json& value) {
  if (!value.is_structured()) return;
  for (auto& member : value) addFields(member);
  if (value.contains("spec")) {
    auto spec = json::parse(value["spec"].get<std::string>());
    addFields(spec);
    value["spec"] = spec.dump();
  }
  if (value.is_object()) value["later"] = {{"number", -1.5}, {"list", {nullptr, true, "text"}}};
}

}  // namespace

MockPeer::MockPeer(Layout const& layout) : identity(detail::transceiver::identityOf(layout)), slot_(2 * kChunkBytes) {
  control_ = detail::ControlPlane::create({.listen = {"127.0.0.1"}}, *this);
  control_->start();
  identity.descriptor.address = control_->address().toString();
  identity.descriptor.incarnation = 77;
  identity.paths = {"ucx"};
  identity.lanes = 1;
  identity.chunkBytes = kChunkBytes;
}

MockPeer::~MockPeer() {
  control_->stop();
  if (channel_) channel_->close();
}

void MockPeer::dial(std::string const& address) {
  std::promise<void> dialling;
  control_->post([&] {
    std::scoped_lock const lock(mutex_);
    if (connection_ != 0) control_->close(std::exchange(connection_, 0));
    control_->dial(detail::Address::parse(address));
    dialling.set_value();
  });
  dialling.get_future().wait();
  await([&] { return connection_ != 0; });
}

void MockPeer::send(wire::Message const& message) {
  auto frame = wire::encode(message);
  if (newer) {
    sendFrame(json::to_msgpack({{"type", "prefetch"}, {"attempt", "not even a number"}}));
    auto value = json::from_msgpack(frame, /*strict=*/false);
    std::vector const tail(frame.begin() + std::ssize(json::to_msgpack(value)), frame.end());
    addFields(value);
    frame = json::to_msgpack(value);
    frame.insert(frame.end(), 16, 0xEE);  // A bulk field that this release does not know.
    frame.insert(frame.end(), tail.begin(), tail.end());
  }
  sendFrame(std::move(frame));
}

void MockPeer::sendFrame(std::vector<std::uint8_t> frame) {
  // Only the control thread writes connection_.
  control_->post([this, frame = std::move(frame)] { control_->send(connection_, frame); });
}

wire::Message MockPeer::next() {
  await([&] { return !messages_.empty(); });
  std::scoped_lock const lock(mutex_);
  auto message = std::move(messages_.front());
  messages_.pop_front();
  return message;
}

Error MockPeer::farewell() {
  for (;;) {
    auto const message = next();
    if (auto const* goodbye = std::get_if<wire::Goodbye>(&message)) {
      await([&] { return connection_ == 0; });
      return wire::remoteError(goodbye->code, goodbye->message);
    }
  }
}

void MockPeer::openChannel(detail::Channel::End end) {
  if (!transport_) {
    transport_ = detail::makeUcxTransport({.wake = [](unsigned) {}}, {.tcpOnly = true});
    buffer_ = transport_->registerBuffer(slot_.data(), slot_.size(), Memory::host());
  }
  channel_ = transport_->open(end, 1,
                              {.signal = [this](std::string bytes) { send(wire::Signal{std::move(bytes)}); },
                               .ready = [this](detail::Channel::Ready const&) { channelReady_ = true; },
                               .failed = [](Error const&) {}});
  await([&] { return std::exchange(channelReady_, false); });
}

void MockPeer::sendChunk(std::uint64_t tag, std::vector<std::byte> const& chunk) {
  std::ranges::copy(chunk, slot_.begin());
  channel_->send(0, tag, buffer_, chunk.size(), completion_);
  complete();
}

std::vector<std::byte> MockPeer::receiveChunk(std::uint64_t tag) {
  channel_->receive(0, tag, buffer_, completion_);
  auto const size = complete();
  return {slot_.data(), slot_.data() + size};
}

Bytes MockPeer::complete() {
  await([&] { return completion_.bytes.has_value(); });
  return std::exchange(completion_.bytes, std::nullopt).value_or(0);
}

Outcome MockPeer::outcomeOf(Transfer const& transfer) {
  await([&] { return transfer.wait({}).has_value(); });
  return transfer.wait({}).value();
}

void MockPeer::await(std::function<bool()> const& condition) {
  bool const held = eventually([&] {
    progress();
    std::scoped_lock const lock(mutex_);
    return condition();
  });
  if (!held) throw std::runtime_error("the mock peer waited in vain");
}

void MockPeer::progress() {
  if (!channel_) return;
  std::unique_lock lock(mutex_);
  auto const signals = std::exchange(signals_, {});
  lock.unlock();
  for (auto const& signal : signals) channel_->onSignal(signal);
  while (transport_->progress(0)) {
  }
}

void MockPeer::onAccepted(ConnectionId connection, std::string const& /*remote*/) { onDialled(connection); }

void MockPeer::onDialled(ConnectionId connection) {
  std::scoped_lock const lock(mutex_);
  connection_ = connection;
  messages_.clear();
  signals_.clear();
}

void MockPeer::onFrame(ConnectionId connection, std::span<std::uint8_t const> frame) {
  auto message = wire::decode(frame);
  std::scoped_lock const lock(mutex_);
  if (answersPings && std::holds_alternative<wire::Ping>(message)) {
    control_->send(connection, wire::encode(wire::Pong{}));
  } else if (auto const* signal = std::get_if<wire::Signal>(&message)) {
    signals_.push_back(signal->bytes);
  } else if (!std::holds_alternative<wire::Renew>(message)) {
    messages_.push_back(std::move(message));
  }
}

void MockPeer::onClosed(ConnectionId connection, Error const& /*error*/) {
  std::scoped_lock const lock(mutex_);
  if (connection == connection_) connection_ = 0;
}

}  // namespace kvferry::test
