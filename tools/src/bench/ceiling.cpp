#include "bench/ceiling.hpp"

#include <algorithm>
#include <future>

#include "bench/ucx_link.hpp"
#include "harness/sockets.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::tools {
namespace {

using detail::Allocation;
using detail::FileDescriptor;

std::shared_ptr<Allocation> touched(Memory memory, Bytes size, Memory pinnedFor = {}) {
  auto buffer = Allocation::plain(memory, size, memory.isCuda() ? Memory::host() : pinnedFor);
  detail::fillBytes(buffer->data(), memory, std::byte{1}, size);
  return buffer;
}

/// The memory of this rank's partner, as this process numbers it.
Memory partnerMemory(Testbed const& bed) {
  auto const mine = bed.layout().memory;
  auto const uuids = bed.job().allGather(mine.isCuda() ? detail::cuda::deviceInfo(mine).uuid : "");
  if (!bed.receives()) return {};
  auto const& uuid = uuids[partnerOf(bed, bed.job().rank())];
  if (uuid.empty()) return {};
  if (uuid == uuids[bed.job().rank()]) return mine;
  for (int device = 0; device < detail::cuda::deviceCount(); ++device) {
    if (detail::cuda::deviceInfo(Memory::cuda(device)).uuid == uuid) return Memory::cuda(device);
  }
  return mine;
}

Timing measureCopy(Testbed& bed, Memory from, Memory to, std::string note) {
  auto const bytes = bed.bytesInto(bed.job().rank());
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
  auto const gpus = (bed.member().context.memory.isCuda() ? 1 : 0) + (bed.member().generation.memory.isCuda() ? 1 : 0);
  constexpr std::array kNotes{"one-thread memcpy", "contiguous cudaMemcpy, pinned", "contiguous cudaMemcpy"};
  return measureCopy(bed, partnerMemory(bed), bed.layout().memory, kNotes.at(gpus));
}

/// Small enough to stay in a core's cache, and large enough that system calls cost little.
constexpr Bytes kTcpBuffer = 512_KiB;

/// Answers each count that arrives with that many bytes, until one is zero.
void serveStream(FileDescriptor const& socket) {
  std::vector<std::byte> const buffer(kTcpBuffer, std::byte{1});
  for (Bytes wanted = 1; wanted != 0;) {
    receiveAll(socket, std::as_writable_bytes(std::span(&wanted, 1)));
    for (Bytes sent = 0; sent < wanted; sent += kTcpBuffer) {
      sendAll(socket, std::span(buffer).first(std::min(kTcpBuffer, wanted - sent)));
    }
  }
}

struct TcpStream {
  FileDescriptor socket;
  std::vector<std::byte> buffer = std::vector<std::byte>(kTcpBuffer);

  void pull(Bytes wanted) {
    sendAll(socket, std::as_bytes(std::span(&wanted, 1)));
    for (Bytes received = 0; received < wanted; received += kTcpBuffer) {
      receiveAll(socket, std::span(buffer).first(std::min(kTcpBuffer, wanted - received)));
    }
  }
};

Timing measureTcp(Testbed& bed, unsigned lanes, std::string const& advertisedHost) {
  std::optional<detail::Listener> listener;
  if (bed.sends()) listener.emplace(detail::Address{bed.member().listenHost}, true);
  auto const addresses =
      bed.job().allGather(listener ? detail::Address{advertisedHost, listener->address().port}.toString() : "");

  std::vector<std::future<void>> servers;
  for (std::size_t i = 0; i < servedBy(bed).size() * lanes; ++i) {
    servers.push_back(std::async(std::launch::async, serveStream, acceptFrom(*listener)));
  }
  listener.reset();
  std::vector<TcpStream> streams;
  for (unsigned i = 0; bed.receives() && i < lanes; ++i) {
    streams.push_back({connectTcp(detail::Address::parse(addresses[partnerOf(bed, bed.job().rank())]))});
  }

  auto const share = bed.bytesInto(bed.job().rank()) / lanes + 1;
  auto const pullAll = [&] {
    std::vector<std::future<void>> pulls;
    for (auto& stream : streams) pulls.push_back(std::async(std::launch::async, &TcpStream::pull, &stream, share));
    for (auto& pull : pulls) pull.get();
  };
  auto samples = bed.sample([&] { return bed.timeTogether(pullAll); });
  for (auto& stream : streams) stream.pull(0);
  for (auto& server : servers) server.get();
  return {std::move(samples), fmt::format("raw TCP, {} stream{}", lanes, lanes == 1 ? "" : "s")};
}

Timing measureUcxSend(Testbed& bed) {
  detail::cuda::DeviceScope const scope(bed.layout().memory);
  auto const own = ceilingBuffer(bed);
  std::shared_ptr<Allocation> pinned;
  UcxLink link(bed.member(), false);
  if (own->memory().isCuda() && !link.movesGpuMemory()) pinned = touched(Memory::host(), own->size(), own->memory());
  auto const buffer = link.enrol(pinned ? *pinned : *own);

  auto const rank = bed.job().rank();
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

unsigned partnerOf(Testbed const& bed, unsigned receiver) {
  auto const senders = bed.senders();
  auto const receivers = bed.receivers();
  auto const index = static_cast<std::size_t>(std::ranges::find(receivers, receiver) - receivers.begin());
  return senders[index * senders.size() / receivers.size()];
}

std::vector<unsigned> servedBy(Testbed const& bed) {
  auto receivers = bed.receivers();
  std::erase_if(receivers, [&](unsigned receiver) { return partnerOf(bed, receiver) != bed.job().rank(); });
  return receivers;
}

std::shared_ptr<Allocation> ceilingBuffer(Testbed const& bed) {
  auto size = bed.bytesInto(bed.job().rank());
  for (auto const receiver : servedBy(bed)) size = std::max(size, bed.bytesInto(receiver));
  return touched(bed.layout().memory, size);
}

Timing measureCeiling(Testbed& bed, TransferResult const& transfer, std::string const& advertisedHost) {
  auto const& route = transfer.route;
  if (route.link == Link::Tcp) return measureTcp(bed, transfer.staging.lanes, advertisedHost);
  if (route.link == Link::Nccl) return measureNcclCeiling(bed);
  if (route.link == Link::Rdma) return measureUcxSend(bed);
  if (route.link == Link::SharedMemory && route.path != Path::Direct) {
    return measureCopy(bed, Memory::host(), Memory::host(), "one-thread memcpy");
  }
  return measureCopyBetweenPools(bed);
}

}  // namespace kvferry::tools
