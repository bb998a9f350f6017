#include "stand_in/wire.hpp"

#include <cstring>

#include "kvferry/detail/system.hpp"

namespace kvferry::benchmarks {
namespace {

using namespace std::chrono_literals;

constexpr Bytes kBufferBytes = 4_MiB;

/// A NIC needs no waking, so the thread stays awake for longer than one of an engine's kernels holds up a chunk.
constexpr Duration kAwakeForGpu = 10ms;

}  // namespace

StandInWire::StandInWire(Memory memory)
    : memory_(memory),
      buffers_(memory.isCuda() ? 32 : 2),
      ring_(detail::Allocation::plain(Memory::host(), buffers_ * kBufferBytes, memory)) {
  while (memory.isCuda() && streams_.size() < 2) streams_.emplace_back(memory);
  while (memory.isCuda() && events_.size() < 2 * buffers_) events_.emplace_back(memory);
  thread_ = std::thread([this] { run(); });
}

StandInWire::~StandInWire() {
  {
    detail::Lock const lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void StandInWire::carry(Chunk chunk) {
  detail::Lock const lock(mutex_);
  for (; chunk.bytes > kBufferBytes; chunk.bytes -= kBufferBytes) {
    inbox_.push_back({chunk.to, chunk.from, kBufferBytes});
    chunk.to += kBufferBytes;
    chunk.from += kBufferBytes;
  }
  inbox_.push_back(std::move(chunk));
  changed_.notify_one();
}

void StandInWire::run() {
  detail::nameThread("kvferry-wire");
  for (TimePoint awakeUntil; admit(pieces_.empty() && Clock::now() >= awakeUntil);) {
    if (failure_) failAll(*failure_);
    try {
      if (!advance()) {
        std::this_thread::yield();
      } else if (memory_.isCuda()) {
        awakeUntil = Clock::now() + kAwakeForGpu;
      }
    } catch (Error const& error) {
      failure_ = error;
    }
  }
}

/// Returns false when it is time to stop.
bool StandInWire::admit(bool sleep) {
  detail::Lock lock(mutex_);
  while (sleep && inbox_.empty() && !stopping_) changed_.wait(lock);
  for (auto& piece : inbox_) pieces_.push_back(std::move(piece));
  inbox_.clear();
  return !stopping_ || !pieces_.empty();
}

/// This thread turns each piece round, since a stream that waited for the other's event could hold up any stream that
/// shares its hardware queue.
bool StandInWire::advance() {
  auto const before = started_ + turned_ + arrived_;
  if (started_ - arrived_ < std::min(buffers_, pieces_.size())) {
    auto const& piece = pieces_[started_ - arrived_];
    copy(Out, started_, bufferOf(started_), piece.from, piece.bytes);
    ++started_;
  }
  if (turned_ < started_ && isCopied(Out, turned_)) {
    auto& piece = pieces_[turned_ - arrived_];
    copy(Back, turned_, piece.to, bufferOf(turned_), piece.bytes);
    ++turned_;
    if (auto const sent = std::exchange(piece.sent, nullptr)) sent(std::nullopt);
  }
  if (arrived_ < turned_ && isCopied(Back, arrived_)) {
    auto const arrived = std::move(pieces_.front().arrived);
    pieces_.pop_front();
    ++arrived_;
    if (arrived) arrived(std::nullopt);
  }
  return started_ + turned_ + arrived_ != before;
}

void StandInWire::copy(Direction direction, std::size_t number, std::byte* to, std::byte const* from, Bytes bytes) {
  if (!memory_.isCuda()) {
    std::memcpy(to, from, bytes);
    return;
  }
  detail::cuda::DeviceScope const scope(memory_);
  detail::cuda::copyAsync(to, from, bytes, memory_, streams_[direction].get());
  events_[number % buffers_ * 2 + direction].record(streams_[direction].get());
}

bool StandInWire::isCopied(Direction direction, std::size_t number) const {
  return !memory_.isCuda() || events_[number % buffers_ * 2 + direction].isDone();
}

std::byte* StandInWire::bufferOf(std::size_t number) const { return ring_->data() + number % buffers_ * kBufferBytes; }

void StandInWire::failAll(Error const& error) {
  for (std::size_t i = 0; started_ != arrived_ && i < streams_.size(); ++i) {
    try {
      streams_[i].synchronize();
    } catch (Error const&) {
      // A stream that has failed touches no buffer any more.
    }
  }
  started_ = turned_ = arrived_;
  for (auto const& piece : std::exchange(pieces_, {})) {
    if (piece.sent) piece.sent(error);
    if (piece.arrived) piece.arrived(error);
  }
}

}  // namespace kvferry::benchmarks
