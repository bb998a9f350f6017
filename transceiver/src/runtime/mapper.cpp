#include "runtime/mapper.hpp"

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/pool_layout.hpp"
#include "machine/handshake.hpp"

namespace kvferry::detail::transceiver {
namespace {

/// A launched copy cannot be withdrawn, so each is sized to last about a millisecond.
constexpr Bytes kCpuPiece = 8_MiB;
constexpr Bytes kPciePiece = 64_MiB;
constexpr Bytes kPeerGpuPiece = 128_MiB;
constexpr Bytes kSameGpuPiece = 1_GiB;

}  // namespace

Mapper::Mapper(Layout const& layout, Tuning const& tuning, std::string socketDir,
               std::function<void(std::exception_ptr)> onError)
    : layout_(layout),
      tuning_(tuning),
      socketDir_(std::move(socketDir)),
      queue_(std::make_shared<WorkQueue>("kvferry-mapper", std::move(onError))) {}

Mapper::~Mapper() {
  closing_ = true;
  queue_->close();
}

void Mapper::map(wire::Welcome welcome, Callback callback) {
  queue_->post([this, welcome = std::move(welcome), callback = std::move(callback)] {
    if (closing_) return;
    try {
      callback(open(welcome), {});
    } catch (Error const& error) {
      callback(nullptr, error.what());
    }
  });
}

std::shared_ptr<Mapping const> Mapper::open(wire::Welcome const& welcome) {
  auto imported = importLayout(welcome.pool, {.user = layout_.memory, .socketDir = socketDir_});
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
    mapping.maxSms = imported.onAnotherGpu ? tuning_.peerGpuSms : tuning_.directSms;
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
    if (!queue->tryPost([dropped] { delete dropped; })) delete dropped;
  });
  return {held, &held->first};
}

std::shared_ptr<void> Mapper::pinOwnPool(Memory gpu) {
  auto pin = pins_[gpu.device()].lock();
  if (!pin) pins_[gpu.device()] = pin = pinHostMemory(extentsOf(layout_), gpu);
  return pin;
}

}  // namespace kvferry::detail::transceiver
