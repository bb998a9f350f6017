#include "runtime/mapper.hpp"

#include <condition_variable>
#include <deque>
#include <mutex>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/pool_layout.hpp"
#include "kvferry/detail/system.hpp"
#include "machine/handshake.hpp"

namespace kvferry::detail {
namespace {

/// A launched copy cannot be withdrawn, so each is sized to last about a millisecond.
constexpr Bytes kCpuPiece = 8_MiB;
constexpr Bytes kPciePiece = 64_MiB;
constexpr Bytes kPeerGpuPiece = 128_MiB;
constexpr Bytes kSameGpuPiece = 1_GiB;

}  // namespace

class Mapper::Queue {
 public:
  /// Returns false once the queue is closed.
  bool push(std::function<void()> task) {
    std::lock_guard const lock(mutex_);
    if (closed_) return false;
    tasks_.push_back(std::move(task));
    changed_.notify_one();
    return true;
  }

  /// Empty once the queue is closed and has run dry.
  std::function<void()> pop() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return closed_ || !tasks_.empty(); });
    if (tasks_.empty()) return {};
    auto task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  void close() {
    std::lock_guard const lock(mutex_);
    closed_ = true;
    changed_.notify_one();
  }

  bool isClosed() {
    std::lock_guard const lock(mutex_);
    return closed_;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  bool closed_ = false;
};

Mapper::Mapper(Layout const& layout, Tuning const& tuning)
    : layout_(layout), tuning_(tuning), queue_(std::make_shared<Queue>()), thread_([this] {
        nameThread("kvferry-mapper");
        while (auto const task = queue_->pop()) task();
      }) {}

Mapper::~Mapper() {
  queue_->close();
  thread_.join();
}

void Mapper::map(wire::Welcome welcome, Callback callback) {
  queue_->push([this, welcome = std::move(welcome), callback = std::move(callback)] {
    if (queue_->isClosed()) return;
    try {
      callback(open(welcome), {});
    } catch (std::exception const& error) {
      callback(nullptr, error.what());
    }
  });
}

std::shared_ptr<Mapping const> Mapper::open(wire::Welcome const& welcome) {
  auto imported = importLayout(welcome.pool, {.user = layout_.memory});
  auto const& claimed = welcome.identity;
  auto const actual = identityOf(imported.layout);
  requireSameSpec(imported.layout.spec, layout_.spec);
  if (actual.blockSizes != claimed.blockSizes || actual.descriptor.topology != claimed.descriptor.topology ||
      actual.descriptor.rank != claimed.descriptor.rank) {
    fail(ErrorCode::Protocol, "it is not the pool that the sender described");
  }

  bool const ownGpu = layout_.memory.isCuda();
  Mapping mapping{.link = claimed.gpu ? Link::CudaIpc : Link::SharedMemory,
                  .executor = ownGpu ? layout_.memory : imported.layout.memory};
  std::shared_ptr<void> pin;
  if (!mapping.executor.isCuda()) {
    mapping.pieceBytes = kCpuPiece;
    mapping.lanes = tuning_.lanes;
  } else if (ownGpu && claimed.gpu) {
    mapping.pieceBytes = imported.onAnotherGpu ? kPeerGpuPiece : kSameGpuPiece;
    mapping.maxSms = tuning_.directSms;
  } else {
    mapping.pieceBytes = kPciePiece;
    mapping.maxSms = tuning_.pcieSms;
    if (!ownGpu) pin = pinOwnPool(mapping.executor);
  }
  mapping.pieceBytes = std::max(mapping.pieceBytes, largestCell(layout_.spec));
  mapping.layout = std::move(imported.layout);

  // The last reference may be dropped by a lane or the control thread, and neither can afford to unmap.
  using Held = std::pair<Mapping, std::shared_ptr<void>>;
  std::shared_ptr<Held> const held(new Held(std::move(mapping), std::move(pin)), [queue = queue_](Held* dropped) {
    if (!queue->push([dropped] { delete dropped; })) delete dropped;
  });
  return {held, &held->first};
}

std::shared_ptr<void> Mapper::pinOwnPool(Memory gpu) {
  auto pin = pins_[gpu.device()].lock();
  if (!pin) pins_[gpu.device()] = pin = pinHostMemory(extentsOf(layout_), gpu);
  return pin;
}

}  // namespace kvferry::detail
