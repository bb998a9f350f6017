#include <algorithm>
#include <cstring>

#include "kvferry/detail/codec.hpp"
#include "kvferry/detail/copy.hpp"
#include "kvferry/detail/pool_layout.hpp"
#include "transceiver/fuzz/targets.hpp"

namespace kvferry::fuzz {
namespace {

using namespace detail;

/// A request with a whole tile and a short one of each format, and cells that pass through.
struct ChunkRequest {
  ChunkRequest() {
    auto spec = CacheSpec::attention(1, 1, 1, KvDtype::Bf16);
    spec.groups[0].parts = {{"a", 1, 128, "bf16"}, {"b", 1, 16, "int8"}, {"c", 1, 128, "fp32"}, {"d", 1, 128, "fp8"}};
    PoolShape const shape{.blockSize = 17, .blocks = {1}};
    pool.resize(poolBytes(spec, {}, 0, shape));
    layout = layOutPool(spec, {}, 0, shape, Memory::host(), pool.data());
    boxes = heldBoxes(layout, blocks);
  }

  std::string encode() const {
    std::string chunk(EncodedShape::of(layout.spec, boxes).mostBytes(), 'x');
    auto const done =
        copier->complete({boxes, Paged{&layout, &blocks}, Encoded{reinterpret_cast<std::byte*>(chunk.data())}});
    return chunk.substr(0, done.encodedBytes);
  }

  /// From an allocation of its own, so that the sanitizer sees a read past it.
  bool decode(std::string_view input) const {
    auto const bytes = std::as_bytes(std::span(input));
    std::vector chunk(bytes.begin(), bytes.end());
    return !copier->complete({boxes, Encoded{chunk.data(), chunk.size()}, Paged{&layout, &blocks}}).malformed;
  }

  std::vector<std::byte> pool;
  Layout layout;
  Blocks blocks{17, {{{0}}}};
  std::vector<Box> boxes;
  std::unique_ptr<Copier> copier = Copier::create(Memory::host());
};

}  // namespace

bool runChunk(std::string_view input) {
  static ChunkRequest const first;
  static ChunkRequest const second;
  bool const accepted = first.decode(input);
  // Whatever that left in the pool is an input for the encoder.
  require(second.decode(first.encode()) && second.pool == first.pool, "a chunk did not come back as it was");
  return accepted;
}

std::vector<std::string> chunkSeeds() {
  ChunkRequest request;
  std::vector seeds{request.encode()};
  for (unsigned const noise : {0x07U, 0xFFU}) {
    for (std::size_t i = 0; i < request.pool.size(); ++i) {
      request.pool[i] = static_cast<std::byte>(0x38 ^ (i * i / 3 & (i % 61 == 0 ? 0xFFU : noise)));
    }
    seeds.push_back(request.encode());
  }
  return seeds;
}

}  // namespace kvferry::fuzz
