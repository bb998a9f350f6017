#include "bench/ceiling.hpp"

#include <algorithm>
#include <array>

#include "bench/ucx_link.hpp"
#include "kvferry/detail/cuda.hpp"

namespace kvferry::benchmarks {
namespace {

using detail::Allocation;

/// The memory of this rank's partner, as this process numbers it.
Memory partnerMemory(Testbed const& bed) {
  auto const mine = bed.layout().memory;
  auto const uuids = bed.world().allGather(mine.isCuda() ? detail::cuda::deviceInfo(mine).uuid : "");
  if (!bed.receives()) return {};
  auto const& uuid = uuids[partnerOf(bed, bed.world().rank())];
  if (uuid.empty()) return {};
  if (uuid == uuids[bed.world().rank()]) return mine;
  return detail::cuda::findGpu(uuid).value_or(mine);
}

Timing measureCopy(Testbed& bed, Memory from, Memory to, std::string note) {
  auto const bytes = bed.bytesInto(bed.world().rank());
  std::shared_ptr<Allocation> source;
  std::shared_ptr<Allocation> destination;
  if (bed.receives()) {
    if (from.isCuda() && to.isCuda() && from != to && detail::cuda::canAccessPeer(to, from)) {
      detail::cuda::enablePeerAccess(to, from);
    }
    source = touched(from, bytes, to);
    destination = touched(to, bytes, from);
  }
  auto const copy = [&] {
    if (bed.receives()) detail::copyBytes(destination->data(), to, source->data(), from, bytes);
  };
  return {bed.sample([&] { return bed.timeTogether(copy); }), std::move(note)};
}

Timing measureCopyBetweenPools(Testbed& bed) {
  auto const gpus = (bed.self().context.memory.isCuda() ? 1 : 0) + (bed.self().generation.memory.isCuda() ? 1 : 0);
  constexpr std::array kNotes{"one-thread memcpy", "contiguous cudaMemcpy, pinned", "contiguous cudaMemcpy"};
  return measureCopy(bed, partnerMemory(bed), bed.layout().memory, kNotes.at(gpus));
}

Timing measureUcxSend(Testbed& bed) {
  detail::cuda::DeviceScope const scope(bed.layout().memory);
  auto const own = ceilingBuffer(bed);
  std::shared_ptr<Allocation> pinned;
  UcxLink link(bed.self(), false);
  if (own->memory().isCuda() && !link.movesGpuMemory()) pinned = touched(Memory::host(), own->size(), own->memory());
  auto const buffer = link.registerMemory(pinned ? *pinned : *own);

  auto const rank = bed.world().rank();
  auto const move = [&] {
    if (bed.receives()) {
      link.receive(partnerOf(bed, rank), buffer.slice(0, bed.bytesInto(rank)));
      link.signal(partnerOf(bed, rank));
    }
    for (auto const receiver : servedBy(bed)) {
      link.awaitSignal(receiver);
      link.send(receiver, buffer.slice(0, bed.bytesInto(receiver)));
    }
    link.drain();
  };
  auto samples = bed.sample([&] { return bed.timeTogether(move, link.idle()); });
  link.close();
  return {std::move(samples), "one contiguous UCX send"};
}

}  // namespace

std::shared_ptr<Allocation> touched(Memory memory, Bytes size, Memory pinnedFor) {
  auto buffer = Allocation::plain(memory, size, memory.isCuda() ? Memory::host() : pinnedFor);
  detail::fillBytes(buffer->data(), memory, std::byte{1}, size);
  return buffer;
}

unsigned partnerOf(Testbed const& bed, unsigned receiver) {
  auto const senders = bed.senders();
  auto const receivers = bed.receivers();
  auto const index = static_cast<std::size_t>(std::ranges::find(receivers, receiver) - receivers.begin());
  return senders[index * senders.size() / receivers.size()];
}

std::vector<unsigned> servedBy(Testbed const& bed) {
  auto receivers = bed.receivers();
  std::erase_if(receivers, [&](unsigned receiver) { return partnerOf(bed, receiver) != bed.world().rank(); });
  return receivers;
}

std::shared_ptr<Allocation> ceilingBuffer(Testbed const& bed) {
  auto size = bed.bytesInto(bed.world().rank());
  for (auto const receiver : servedBy(bed)) size = std::max(size, bed.bytesInto(receiver));
  return touched(bed.layout().memory, size);
}

Timing measureCeiling(Testbed& bed, TransferResult const& transfer, std::string const& advertisedHost) {
  auto const& route = transfer.route;
  if (route.link == Link::Tcp) return measureTcpCeiling(bed, transfer.staging.lanes, advertisedHost);
  if (route.link == Link::Nccl) return measureNcclCeiling(bed);
  if (route.link == Link::Rdma) return measureUcxSend(bed);
  if (route.link == Link::SharedMemory && route.path != Path::Direct) {
    return measureCopy(bed, Memory::host(), Memory::host(), "one-thread memcpy");
  }
  return measureCopyBetweenPools(bed);
}

}  // namespace kvferry::benchmarks
