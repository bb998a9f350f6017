#include <fmt/core.h>

#include <future>
#include <thread>

#include "bench/ceiling.hpp"

namespace kvferry::benchmarks {

Timing measureWireCeiling(Testbed& bed, StandInWire& wire, Bytes chunkBytes) {
  // Like staging, the buffers are used again and again.
  auto const bytes = bed.bytesInto(bed.world().rank());
  auto const chunks = (bytes + chunkBytes - 1) / chunkBytes;
  auto const slots = std::min(chunks, std::max<Bytes>(128_MiB / chunkBytes, 1));
  auto const half = slots * chunkBytes;
  auto const buffer = chunks != 0 ? touched(wire.memory(), 2 * half) : nullptr;

  auto const move = [&] {
    if (chunks == 0) return;
    auto const outcome = std::make_shared<std::promise<std::optional<Error>>>();
    auto arrived = outcome->get_future();
    for (Bytes i = 0; i < chunks; ++i) {
      auto* const from = buffer->data() + i % slots * chunkBytes;
      StandInWire::Chunk chunk{from + half, from, std::min(chunkBytes, bytes - i * chunkBytes)};
      if (i + 1 == chunks) chunk.arrived = [outcome](std::optional<Error> const& error) { outcome->set_value(error); };
      wire.carry(std::move(chunk));
    }
    while (arrived.wait_for(Duration::zero()) != std::future_status::ready) std::this_thread::yield();
    if (auto const error = arrived.get()) throw Error(*error);
  };
  return {bed.sample([&] { return bed.timeTogether(move); }),
          fmt::format("the stand-in's wire alone, in chunks of {}", formatBytes(chunkBytes))};
}

}  // namespace kvferry::benchmarks
