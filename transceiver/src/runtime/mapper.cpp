#include "runtime/mapper.hpp"

#include <algorithm>
#include <tuple>

#include "kvferry/detail/copy_engine.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"
#include "kvferry/detail/pool_layout.hpp"
#include "kvferry/detail/rounding.hpp"
#include "machine/handshake.hpp"

namespace kvferry::detail::transceiver {
namespace {

/// A launched copy cannot be withdrawn, so each is sized to last about a millisecond.
constexpr Bytes kCpuPiece = 8_MiB;
constexpr Bytes kPciePiece = 64_MiB;
constexpr Bytes kPeerGpuPiece = 128_MiB;
constexpr Bytes kSameGpuPiece = 1_GiB;

/// A copy engine takes these in turn with other transfers', and a batch needs several of those that pass through a
/// buffer.
constexpr Bytes kPitchedPiece = 8_MiB;
constexpr Bytes kPcieWindow = 3 * kPciePiece;

/// Whether a block's cells lie alike in the two pools.
bool haveOneOrder(Layout const& a, Layout const& b) {
  return std::ranges::equal(a.groups, b.groups, [](auto const& x, auto const& y) {
    return x.regions.empty() || y.regions.empty() ||
           (x.regions[0].headStride == y.regions[0].headStride && x.regions[0].tokenStride == y.regions[0].tokenStride);
  });
}

/// Whole blocks of both pools, and about a piece of what they have in common.
Tokens sliceOf(Layout const& own, Layout const& other, Bytes pieceBytes) {
  Tokens block = 1;
  for (auto const* layout : {&own, &other}) {
    for (auto const& group : layout->groups) block = std::max<Tokens>(block, group.blockSize);
  }
  auto const bytesInBlock = [&](Layout const& layout) {
    Blocks const blocks{block, std::vector(layout.groups.size(), BlockTable{.tokens = 1})};
    return bytesOf(layout.spec, heldBoxes(layout, blocks));
  };
  return block * std::max<Bytes>(1, pieceBytes / std::max<Bytes>(1, std::min(bytesInBlock(own), bytesInBlock(other))));
}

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
    planAcrossPcie(mapping, imported.layout);
    if (!ownGpu) pin = pinOwnPool(mapping.executor);
  }
  mapping.pieceBytes = std::max(mapping.pieceBytes, largestCell(layout_.spec));
  mapping.layout = std::move(imported.layout);
  auto board = welcome.board ? openBoard(*welcome.board) : nullptr;
  if (board) mapping.board = BoardView({board->extents().at(0).data, board->extents().at(0).size});

  // The last reference may be dropped by a lane or the control thread, and neither can afford to unmap.
  using Held = std::tuple<Mapping, std::shared_ptr<void>, std::unique_ptr<Import>>;
  std::shared_ptr<Held> const held(new Held(std::move(mapping), std::move(pin), std::move(board)),
                                   [queue = queue_](Held* dropped) {
                                     if (!queue->tryPost([dropped] { delete dropped; })) delete dropped;
                                   });
  return {held, &std::get<Mapping>(*held)};
}

/// The GPU's pipeline chooses for each piece. This cuts them so that it can spare the SMs, if the pools allow that.
void Mapper::planAcrossPcie(Mapping& mapping, Layout const& sender) const {
  bool const isUp = layout_.memory.isCuda();
  mapping.maxSms = tuning_.pcieSms;
  mapping.pieceBytes = kPciePiece;
  auto fit = engineFitOf(isUp ? sender : layout_, CopyEngine::calls());
  auto const onGpu = engineFitOf(isUp ? layout_ : sender, CopyEngine::calls());
  EngineFit const both{fit.acrossLayers && onGpu.acrossLayers, fit.any && onGpu.any};
  if ((both.acrossLayers || both.any) && haveOneOrder(layout_, sender)) {
    fit = both;
    mapping.pieceBytes = kPitchedPiece;
  } else if ((fit.acrossLayers || fit.any) && isUp && tuning_.batchStreams != 0) {
    mapping.pieceBytes = tuning_.chunkBytes;
  } else {
    return;
  }
  mapping.depth = static_cast<unsigned>(divideUp(kPcieWindow, mapping.pieceBytes));
  if (fit.acrossLayers) mapping.sliceTokens = sliceOf(layout_, sender, mapping.pieceBytes);
}

/// Without it, fetches ask the sender.
std::unique_ptr<Import> Mapper::openBoard(std::string const& reference) const {
  try {
    auto board = Import::open(reference, {.socketDir = socketDir_});
    auto const& extents = board->extents();
    bool const isUsable = !board->memory().isCuda() && extents.size() == 1 &&
                          reinterpret_cast<std::uintptr_t>(extents[0].data) % alignof(std::uint64_t) == 0;
    return isUsable ? std::move(board) : nullptr;
  } catch (Error const& error) {
    log(LogLevel::Info, "cannot map a sender's board of offers: {}", error.what());
    return nullptr;
  }
}

std::shared_ptr<void> Mapper::pinOwnPool(Memory gpu) {
  auto pin = pins_[gpu.device()].lock();
  if (!pin) pins_[gpu.device()] = pin = pinHostMemory(extentsOf(layout_), gpu);
  return pin;
}

}  // namespace kvferry::detail::transceiver
