#include "kvferry/detail/inquiry.hpp"

#include <future>

#include "kvferry/detail/control.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/system.hpp"
#include "machine/handshake.hpp"

namespace kvferry::detail {
namespace {

/// Lets the control plane's own timeout, whose message tells how far the connection got, come first.
constexpr Duration kGrace = std::chrono::milliseconds(500);

class Inquiry final : public ControlPlane::Handler {
 public:
  Inquiry(std::vector<std::string> const& secrets, Duration timeout)
      : timeout_(timeout),
        control_(
            ControlPlane::create({.listen = {"127.0.0.1"}, .secrets = secrets, .connectTimeout = timeout}, *this)) {}

  wire::Identity ask(Address const& address) {
    auto answer = answer_.get_future();
    control_->start();
    control_->post([this, address] { control_->dial(address); });
    bool const came = answer.wait_until(deadlineAfter(Clock::now(), timeout_) + kGrace) == std::future_status::ready;
    control_->stop();
    if (!came) {
      fail(ErrorCode::Timeout, "{} did not describe itself within {}", printable(address.toString()),
           formatDuration(timeout_));
    }
    if (error_) throw Error(*error_);
    return answer.get();
  }

 private:
  void onAccepted(ConnectionId connection, std::string const& /*remote*/) override { control_->close(connection); }

  void onDialled(ConnectionId connection) override {
    control_->send(connection, wire::encode(wire::Hello{.inquiry = true}));
  }

  void onFrame(ConnectionId connection, std::span<std::uint8_t const> frame) override {
    try {
      auto message = wire::decode(frame);
      if (auto const* goodbye = std::get_if<wire::Goodbye>(&message)) {
        throw wire::remoteError(goodbye->code, goodbye->message);
      }
      if (auto* welcome = std::get_if<wire::Welcome>(&message)) {
        control_->close(connection);
        answer_.set_value(std::move(welcome->identity));
      }
    } catch (Error const& error) {
      control_->close(connection);
      onClosed(connection, error);
    }
  }

  void onClosed(ConnectionId /*connection*/, Error const& error) override {
    error_ = error;
    answer_.set_value({});
  }

  TimePoint onIdle() override { return TimePoint::max(); }

  Duration timeout_;
  std::promise<wire::Identity> answer_;
  std::optional<Error> error_;
  std::unique_ptr<ControlPlane> control_;
};

}  // namespace

PeerDescription describePeer(std::string const& address, std::vector<std::string> const& secrets, Duration timeout) {
  auto const identity = Inquiry(secrets, timeout).ask(Address::parse(address));
  transceiver::requireCompatible(identity, identity);
  return {identity.descriptor, CacheSpec::fromJson(identity.spec), identity.blockSizes, identity.gpu, identity.paths};
}

void requireSameCache(PeerDescription const& context, PeerDescription const& generation) {
  auto const greetingOf = [](PeerDescription const& peer) {
    return wire::Identity{.descriptor = peer.descriptor, .spec = peer.spec.toJson(), .blockSizes = peer.blockSizes};
  };
  transceiver::requireCompatible(greetingOf(context), greetingOf(generation));
}

}  // namespace kvferry::detail
