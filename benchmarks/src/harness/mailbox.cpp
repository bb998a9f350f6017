#include "harness/mailbox.hpp"

#include "harness/packing.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/version.hpp"

namespace kvferry::benchmarks {
namespace {

/// Starts each frame.
struct Envelope {
  FrameKind kind;
  std::uint32_t from;
  std::uint32_t to;
};

std::string packError(Error const& error) { return fmt::format("{} {}", toString(error.code()), error.what()); }

Error unpackError(std::string const& text) {
  auto const space = text.find(' ');
  return Error(parseErrorCode(text.substr(0, space)).value_or(ErrorCode::Internal), text.substr(space + 1));
}

}  // namespace

Mailbox::Mailbox(unsigned rank, unsigned size, detail::ControlPlane::Options const& control, OnFailure onFailure)
    : rank_(rank),
      size_(size),
      greeting_(fmt::format("kvferry {} with {} ranks", version(), size)),
      onFailure_(std::move(onFailure)),
      plane_(detail::ControlPlane::create(control, *this)) {
  plane_->start();
}

std::optional<Error> Mailbox::join(detail::Address const& rankZero) {
  plane_->post([this, rankZero] {
    connections_[0] = plane_->dial(rankZero);
    ranks_ = {{connections_[0], 0}};
  });
  auto const status = take(FrameKind::Status, 0, std::chrono::seconds(30));
  if (!status) return Error(ErrorCode::Timeout, "what listens there is not rank 0 of a job");
  return status->empty() ? std::nullopt : std::optional(unpackError(*status));
}

void Mailbox::send(FrameKind kind, unsigned to, std::string const& bytes) {
  if (to == rank_) return deliver(kind, rank_, bytes);
  plane_->post([this, to, frame = pack(Envelope{kind, rank_, to}) + bytes] {
    write(connections_.at(rank_ == 0 ? to : 0), frame);
  });
}

void Mailbox::sendFailure(Error const& error) { send(FrameKind::Failure, 0, packError(error)); }

std::optional<std::string> Mailbox::take(FrameKind kind, unsigned from, Duration timeout) {
  detail::Lock lock(mutex_);
  auto& queue = queues_[{kind, from}];
  if (timeout > Duration::zero()) arrived_.wait_for(lock, timeout, [&] { return !queue.empty(); });
  if (queue.empty()) return std::nullopt;
  auto bytes = std::move(queue.front());
  queue.pop_front();
  return bytes;
}

void Mailbox::onFrame(detail::ConnectionId connection, std::span<std::uint8_t const> frame) {
  if (frame.size() < sizeof(Envelope)) return plane_->close(connection);
  std::string_view const bytes(reinterpret_cast<char const*>(frame.data()), frame.size());
  auto const [kind, from, to] = unpack<Envelope>(bytes);
  std::string body(bytes.substr(sizeof(Envelope)));

  if (kind == FrameKind::Hello && rank_ == 0) return admit(connection, from, body);
  if (!ranks_.contains(connection) || from >= size_) return plane_->close(connection);
  if (kind == FrameKind::Status && body.empty()) running_ = true;
  if (to == rank_) return deliver(kind, from, std::move(body));
  if (connections_.contains(to)) write(connections_[to], bytes);
}

void Mailbox::onClosed(detail::ConnectionId connection, Error const& error) {
  if (!ranks_.contains(connection)) return;
  if (running_) return onFailure_(ranks_[connection], std::nullopt);
  deliver(FrameKind::Status, ranks_[connection], packError(error));
}

void Mailbox::admit(detail::ConnectionId connection, unsigned rank, std::string const& greeting) {
  auto const answer = pack(Envelope{FrameKind::Status, 0, rank});
  if (greeting != greeting_ || rank == 0 || rank >= size_ || !connections_.emplace(rank, connection).second) {
    auto const refusal = detail::makeError(ErrorCode::Mismatch, "it runs {} and has no place for rank {} of {}",
                                           greeting_, rank, detail::printable(greeting));
    write(connection, answer + packError(refusal));
    return plane_->close(connection);
  }
  ranks_[connection] = rank;
  write(connection, answer);
  deliver(FrameKind::Hello, rank, {});
}

void Mailbox::deliver(FrameKind kind, unsigned from, std::string body) {
  if (kind == FrameKind::Failure) return onFailure_(from, unpackError(body));
  detail::Lock const lock(mutex_);
  queues_[{kind, kind == FrameKind::Message ? 0 : from}].push_back(std::move(body));
  arrived_.notify_all();
}

void Mailbox::write(detail::ConnectionId connection, std::string_view frame) {
  plane_->send(connection, {reinterpret_cast<std::uint8_t const*>(frame.data()), frame.size()});
}

}  // namespace kvferry::benchmarks
