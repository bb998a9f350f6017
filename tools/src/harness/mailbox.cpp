#include "harness/mailbox.hpp"

#include <algorithm>

#include "harness/packing.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/version.hpp"

namespace kvferry::tools {

using namespace std::chrono_literals;

Mailbox::Mailbox(Options options)
    : options_(std::move(options)),
      collectives_(options_.size),
      joined_(options_.size),
      plane_(detail::ControlPlane::create(options_.control, *this)) {
  joined_[options_.rank] = true;
  plane_->start();
}

Mailbox::~Mailbox() { plane_->stop(); }

std::optional<unsigned> Mailbox::firstAbsent(Duration timeout) {
  std::unique_lock lock(mutex_);
  auto const absent = [&] { return std::find(joined_.begin(), joined_.end(), false); };
  if (changed_.wait_for(lock, timeout, [&] { return absent() == joined_.end(); })) return std::nullopt;
  return static_cast<unsigned>(absent() - joined_.begin());
}

std::optional<Error> Mailbox::join(detail::Address const& leader) {
  plane_->post([this, leader] { connections_[0] = plane_->dial(leader); });
  std::unique_lock lock(mutex_);
  if (!changed_.wait_for(lock, 30s, [&] { return joined_[0] || joinError_; })) {
    return detail::makeError(ErrorCode::Timeout, "what listens there is not rank 0 of a job");
  }
  return std::exchange(joinError_, std::nullopt);
}

void Mailbox::send(Kind kind, unsigned to, std::string const& bytes) {
  Header const header{kind, options_.rank, to};
  if (to == options_.rank) return deliver(header, bytes);
  plane_->post([this, to, frame = pack(header) + bytes] {
    auto const next = connections_.find(options_.rank == 0 ? to : 0);
    if (next == connections_.end()) return;
    plane_->send(next->second, {reinterpret_cast<std::uint8_t const*>(frame.data()), frame.size()});
  });
}

std::optional<std::string> Mailbox::takeCollective(unsigned from, Duration timeout) {
  return take(collectives_.at(from), timeout);
}

std::optional<std::string> Mailbox::takeMessage(Duration timeout) { return take(messages_, timeout); }

std::optional<std::string> Mailbox::take(std::deque<std::string>& queue, Duration timeout) {
  std::unique_lock lock(mutex_);
  if (timeout > Duration::zero()) changed_.wait_for(lock, timeout, [&] { return !queue.empty(); });
  if (queue.empty()) return std::nullopt;
  auto bytes = std::move(queue.front());
  queue.pop_front();
  return bytes;
}

void Mailbox::reportFailure(Error const& error) {
  send(Kind::Failure, 0, fmt::format("{} {}", toString(error.code()), error.what()));
}

void Mailbox::finish() {
  std::unique_lock lock(mutex_);
  finishing_ = true;
  // Rank 0 says goodbye once it expects the others to leave, and stays until they have.
  if (options_.rank == 0) {
    lock.unlock();
    for (unsigned rank = 1; rank < options_.size; ++rank) send(Kind::Goodbye, rank, {});
    lock.lock();
  }
  changed_.wait_for(lock, 60s, [&] { return goodbyes_ >= (options_.rank == 0 ? options_.size - 1 : 1); });
}

std::string Mailbox::greeting() const { return fmt::format("kvferry {} with {} ranks", version(), options_.size); }

void Mailbox::onDialled(detail::ConnectionId /*connection*/) { send(Kind::Hello, 0, greeting()); }

std::optional<unsigned> Mailbox::rankOf(detail::ConnectionId connection) const {
  for (auto const& [rank, known] : connections_) {
    if (known == connection) return rank;
  }
  return std::nullopt;
}

void Mailbox::onFrame(detail::ConnectionId connection, std::span<std::uint8_t const> frame) {
  if (frame.size() < sizeof(Header)) return plane_->close(connection);
  std::string_view const bytes(reinterpret_cast<char const*>(frame.data()), frame.size());
  auto const header = unpack<Header>(bytes.substr(0, sizeof(Header)));
  std::string body(bytes.substr(sizeof(Header)));

  if (header.kind == Kind::Hello && options_.rank == 0) return admit(connection, header.from, body);
  if (!rankOf(connection) || header.from >= options_.size) return plane_->close(connection);
  if (header.to == options_.rank) return deliver(header, std::move(body));
  if (auto const next = connections_.find(header.to); next != connections_.end()) plane_->send(next->second, frame);
}

void Mailbox::admit(detail::ConnectionId connection, unsigned rank, std::string const& theirs) {
  if (theirs != greeting() || rank == 0 || rank >= options_.size || connections_.contains(rank)) {
    auto const refusal =
        pack(Header{Kind::Welcome, 0, rank}) +
        fmt::format("it runs {} and has no place for rank {} of {}", greeting(), rank, detail::printable(theirs));
    plane_->send(connection, {reinterpret_cast<std::uint8_t const*>(refusal.data()), refusal.size()});
    return plane_->close(connection);
  }
  connections_[rank] = connection;
  send(Kind::Welcome, rank, {});
  std::lock_guard const lock(mutex_);
  joined_[rank] = true;
  changed_.notify_all();
}

void Mailbox::deliver(Header header, std::string body) {
  if (header.kind == Kind::Failure) {
    auto const space = body.find(' ');
    auto const code = parseErrorCode(body.substr(0, space)).value_or(ErrorCode::Internal);
    return options_.onFailure(header.from, Error(code, body.substr(space + 1)));
  }
  std::lock_guard const lock(mutex_);
  if (header.kind == Kind::Welcome && body.empty()) joined_[0] = true;
  if (header.kind == Kind::Welcome && !body.empty()) joinError_ = Error(ErrorCode::Mismatch, body);
  if (header.kind == Kind::Goodbye) ++goodbyes_;
  if (header.kind == Kind::Collective) {
    collectives_[header.from].push_back(std::move(body));
  } else if (header.kind == Kind::Message) {
    messages_.push_back(std::move(body));
  }
  changed_.notify_all();
}

void Mailbox::onClosed(detail::ConnectionId connection, Error const& error) {
  auto const rank = rankOf(connection);
  if (!rank) return;
  std::unique_lock lock(mutex_);
  if (!joined_[*rank]) {
    if (!joinError_) joinError_ = error;
  } else if (options_.rank == 0 ? finishing_ : goodbyes_ > 0) {
    ++goodbyes_;
  } else {
    lock.unlock();
    return options_.onFailure(*rank, std::nullopt);
  }
  changed_.notify_all();
}

}  // namespace kvferry::tools
