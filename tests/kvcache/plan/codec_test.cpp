#include "kvferry/detail/codec.hpp"

#include <hwy/targets.h>

#include "kvcache/plan/emulated_gpu.hpp"
#include "kvcache/plan/reference_codec.hpp"
#include "support/gpu.hpp"
#include "support/values.hpp"

namespace kvferry::test {
namespace {

using namespace detail;

/// A copier, and the memory that its pools and chunks lie in.
struct Processor {
  std::unique_ptr<Copier> copier = Copier::create({});
  Memory memory;
};

/// One request in two pools of different orders and block sizes, and its chunk.
class Coded {
 public:
  Coded(CacheSpec const& spec, Tokens tokens, Processor& encoder, Processor& decoder, Bytes misalignment = 0)
      : encoder_(encoder),
        decoder_(decoder),
        sender_(spec, {.blockSize = 1,
                       .blocks = static_cast<std::uint32_t>(tokens),
                       .order = MemoryOrder::HeadMajor,
                       .memory = encoder.memory,
                       .exportable = false,
                       .misalignment = misalignment}),
        receiver_(spec, {.blocks = static_cast<std::uint32_t>(tokens / 16 + 2),
                         .order = MemoryOrder::PartsInCell,
                         .memory = decoder.memory,
                         .exportable = false,
                         .misalignment = misalignment}),
        offered_(sender_.allocate(tokens)),
        wanted_(receiver_.allocate(tokens)) {
    auto const& parts = spec.groups[0].parts;
    for (std::uint32_t layer = 0; layer < spec.layers; ++layer) {
      for (std::uint32_t part = 0; part < parts.size(); ++part) {
        boxes_.push_back(
            {0, part, {layer, layer + 1}, {0, parts[part].heads}, {0, static_cast<std::uint32_t>(tokens)}});
        rows.push_back({parts[part].cellBytes % 16 == 0 ? parts[part].format : "", bytesOf(spec, boxes_.back())});
        bytes += rows.back().bytes;
      }
    }
    shape = EncodedShape::of(spec, boxes_);
  }

  /// The slot is exactly as long as it may be, so that a sanitizer sees any access past it, and starts as poison.
  std::vector<std::byte> encode(std::span<std::byte const> cells) {
    writeCells(sender_, offered_, cells);
    std::vector chunk(shape.mostBytes(), TestPool::kPoison);
    auto const done = withChunk(
        encoder_, chunk, [&](Encoded side) { return Copy{boxes_, Paged{&sender_.layout(), &offered_}, side, true}; });
    checksum_ = done.checksum;
    EXPECT_EQ(checksum_, encoder_.copier->run({boxes_, Paged{&sender_.layout(), &offered_}, Nowhere{}, true}));
    chunk.resize(done.encodedBytes);
    return chunk;
  }

  /// Nothing if it is malformed.
  std::optional<std::vector<std::byte>> decode(std::vector<std::byte> chunk, bool isIntact = true) {
    receiver_.poison(wanted_);
    auto const done = withChunk(decoder_, chunk, [&](Encoded side) {
      return Copy{boxes_, side, Paged{&receiver_.layout(), &wanted_}, isIntact};
    });
    EXPECT_TRUE(receiver_.isPoisonOutside({wanted_}));
    if (done.malformed) return std::nullopt;
    EXPECT_EQ(done.checksum, isIntact ? checksum_ : 0);
    return readCells(receiver_, wanted_);
  }

  /// Returns how many times smaller the chunk was.
  double roundTrip(std::vector<std::byte> cells) {
    cells.resize(bytes);
    auto const chunk = encode(cells);
    EXPECT_TRUE(ReferenceDecoder::decode(chunk, rows) == cells);
    EXPECT_TRUE(decode(chunk) == cells);
    return static_cast<double>(bytes) / static_cast<double>(chunk.size());
  }

  std::vector<ReferenceDecoder::Row> rows;
  Bytes bytes = 0;
  EncodedShape shape;

 private:
  static Copier::Done withChunk(Processor& on, std::vector<std::byte>& chunk, auto copyOf) {
    if (!on.memory.isCuda() || chunk.empty()) return on.copier->complete(copyOf(Encoded{chunk.data(), chunk.size()}));
    auto const slot = Allocation::plain(on.memory, chunk.size());
    copyBytes(slot->data(), on.memory, chunk.data(), Memory::host(), chunk.size());
    auto const done = on.copier->complete(copyOf(Encoded{slot->data(), chunk.size()}));
    copyBytes(chunk.data(), Memory::host(), slot->data(), on.memory, chunk.size());
    return done;
  }

  Processor& encoder_;
  Processor& decoder_;
  TestPool sender_;
  TestPool receiver_;
  Blocks offered_;
  Blocks wanted_;
  std::vector<Box> boxes_;
  std::uint64_t checksum_ = 0;
};

CacheSpec specOfParts(std::uint32_t layers, std::vector<PartSpec> parts) {
  auto spec = CacheSpec::attention(layers, 1, 1, KvDtype::Bf16);
  spec.groups[0].parts = std::move(parts);
  return spec;
}

std::vector<std::byte> randomBytes(Bytes size, std::uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<std::byte> bytes(size);
  for (auto& byte : bytes) byte = static_cast<std::byte>(random());
  return bytes;
}

/// NaNs, infinities and denormals are among them: as neighbours, which mostly get codes, and scattered, as escapes.
void checkEveryPattern(Processor& encoder, Processor& decoder) {
  for (std::string const format : {"bf16", "fp32", "fp8"}) {
    SCOPED_TRACE(format);
    Coded coded(specOfParts(1, {{"k", 2, 256, format}}), 2304, encoder, decoder);
    auto cells = normalValues(coded.bytes, format, 1);
    for (std::uint32_t pattern = 0; pattern < 65536; ++pattern) {
      std::memcpy(&cells[std::size_t{pattern} * 2], &pattern, 2);
      std::memcpy(&cells[128_KiB + std::size_t{pattern} * 16 + 2], &pattern, 2);
    }
    EXPECT_GT(coded.roundTrip(cells), 1.0);
  }
}

void checkAwkwardLengths(Processor& encoder, Processor& decoder, std::uint32_t seeds) {
  std::array<std::string, 4> const formats{"bf16", "fp32", "fp8", "int8"};
  std::uint32_t valid = 0;
  for (std::uint32_t seed = 0; seed < seeds && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    std::mt19937 random(seed);
    auto const among = [&](std::vector<std::uint32_t> const& values) { return values[random() % values.size()]; };
    auto const heads = among({1, 2, 3});
    auto const cell = among({16, 48, 128, 656, 2064});
    auto const other = among({16, 24, 64});
    auto const spec =
        specOfParts(among({1, 3}), {{"k", heads, cell, formats[seed % 3]}, {"v", heads, other, formats[random() % 4]}});
    auto const tokens = among({1, 2, 15, 16, 127, 128, 129, 200, 300});
    Coded coded(spec, tokens, encoder, decoder, among({0, 0, 1, 8}));
    if (!coded.shape.isValid()) continue;
    ++valid;
    auto cells = normalValues(coded.bytes, formats[seed % 3], seed);
    // Some tiles will not shrink, some barely do, and some have a single symbol.
    auto const noise = randomBytes(std::min<Bytes>(cells.size(), random() % 6000), seed);
    std::ranges::copy(noise, cells.begin());
    std::fill_n(cells.rbegin(), std::min<Bytes>(cells.size() / 2, random() % 6000),
                static_cast<std::byte>(among({0, 255})));
    coded.roundTrip(cells);
  }
  EXPECT_GT(valid, seeds / 2);
}

void checkSizes(Processor& processor) {
  for (auto const& [format, least] : {std::pair{"bf16", 1.38}, std::pair{"fp32", 1.15}, std::pair{"fp8", 1.07}}) {
    Coded coded(specOfParts(2, {{"k", 3, 128, format}}), 256, processor, processor);
    EXPECT_GT(coded.roundTrip(normalValues(coded.bytes, format, 2)), least) << format;
    EXPECT_GT(coded.roundTrip(randomBytes(coded.bytes, 3)), 1 / 1.005) << format;
  }
}

void checkMalformed(Processor& decoder) {
  Processor cpu;
  Coded coded(specOfParts(1, {{"k", 1, 128, "bf16"}}), 67, cpu, decoder);
  auto cells = normalValues(coded.bytes, "bf16", 4);
  std::ranges::copy(randomBytes(2048, 5), cells.begin() + 2048);
  auto const chunk = coded.encode(cells);
  ASSERT_TRUE(coded.decode(chunk) == cells);

  for (std::size_t const size :
       {std::size_t{0}, std::size_t{16}, std::size_t{32}, std::size_t{48}, chunk.size() - 1024, chunk.size() - 16,
        chunk.size() - 1, chunk.size() + 16, coded.shape.mostBytes() + 16}) {
    auto other = chunk;
    other.resize(size);
    EXPECT_FALSE(coded.decode(other, false)) << "a length of " << size;
  }
  for (std::size_t tile = 0; tile < coded.shape.tiles; ++tile) {
    for (unsigned bit = 0; bit < 24; ++bit) {
      auto other = chunk;
      other[4 * tile + bit / 8] ^= std::byte{1} << (bit % 8);
      EXPECT_FALSE(coded.decode(other, false)) << "bit " << bit << " of tile " << tile << "'s offset";
    }
    auto other = chunk;
    other[4 * tile + 3] = other[4 * tile + 3] == std::byte{255} ? std::byte{120} : std::byte{255};
    EXPECT_FALSE(coded.decode(other, false)) << "the kind of tile " << tile;
  }
  for (auto const planes : {std::byte{0}, std::byte{255}}) {
    auto other = chunk;
    std::fill_n(other.begin() + 32 + 1024, 384, planes);
    EXPECT_FALSE(coded.decode(other, false)) << "the count of escapes";
  }
  for (std::uint32_t seed = 0; seed < 20; ++seed) EXPECT_FALSE(coded.decode(randomBytes(chunk.size(), seed), false));
  EXPECT_TRUE(coded.decode(chunk) == cells);
}

TEST(Codec, KeepsEveryPatternBetweenTheCpuAndTheKernel) {
  Processor cpu;
  Processor kernel{makeEmulatedGpuCopier()};
  checkEveryPattern(cpu, kernel);
  checkEveryPattern(kernel, cpu);
}

TEST(Codec, KeepsAwkwardLengthsBetweenTheCpuAndTheKernel) {
  Processor cpu;
  Processor kernel{makeEmulatedGpuCopier(1_KiB)};
  checkAwkwardLengths(cpu, kernel, 45);
  checkAwkwardLengths(kernel, cpu, 45);
}

TEST(Codec, ShrinksValuesAndBarelyGrowsNoiseWithEachInstructionSet) {
  for (auto const target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    Processor cpu;
    checkSizes(cpu);
  }
  hwy::SetSupportedTargetsForTest(0);
  Processor kernel{makeEmulatedGpuCopier()};
  checkSizes(kernel);
}

TEST(Codec, RefusesAWrongLengthOffsetOrCount) {
  Processor cpu;
  checkMalformed(cpu);
  Processor kernel{makeEmulatedGpuCopier()};
  checkMalformed(kernel);
}

/// The sample of docs/protocol.md.
TEST(Codec, KeepsItsFrozenSample) {
  Processor cpu;
  Coded coded(specOfParts(1, {{"k", 1, 16, "bf16"}}), 129, cpu, cpu);
  std::vector<std::uint16_t> values(1032, 0x3F80);
  values[1] = 0xC040;
  values[256] = 0x0001;
  std::vector<std::uint8_t> frozen(16 + 1424 + 16);
  auto const put = [&](std::size_t at, std::vector<std::uint8_t> const& bytes) {
    std::ranges::copy(bytes, &frozen[at]);
  };
  put(0, {0, 0, 0, 124, 89, 0, 0, 255});
  put(16, {0x00, 0x01, 0xC0});
  for (std::size_t const plane : {0, 1, 3, 4}) put(16 + 1024 + plane * 64, std::vector<std::uint8_t>(64, 0xFF));
  put(16 + 1024, {0xFB});
  put(16 + 1024 + 64, {0xFB});
  put(16 + 1024 + 128, {0x06});
  for (std::size_t at = 16 + 1424; at < frozen.size(); at += 2) put(at, {0x80, 0x3F});
  auto const cells = std::as_bytes(std::span(values));
  auto const chunk = std::as_bytes(std::span(frozen));
  EXPECT_TRUE(std::ranges::equal(coded.encode(cells), chunk));
  EXPECT_TRUE(std::ranges::equal(coded.decode({chunk.begin(), chunk.end()}).value(), cells));
}

TEST(Codec, LeavesOutBoxesWhoseTokensLieFarApart) {
  auto const isValid = [](TokenSet tokens) {
    return EncodedShape::of(specOfParts(1, {{"k", 1, 64, "bf16"}}), {{Box{0, 0, {0, 1}, {0, 1}, tokens}}}).isValid();
  };
  EXPECT_TRUE(isValid({0, 1'000'000, 1, 64}) && isValid({0, 1'000'000, 256, 4096}));
  EXPECT_FALSE(isValid({0, 1'000'000, 1, 128}) || isValid({0, 1'000'000, 1000, 100'000}));
}

TEST(Codec, KnowsTheEnginesNamesForItsFormats) {
  for (auto const* format :
       {"bf16", "bfloat16", "bfloat16/FLASH_ATTN/NHC", "uint8/fp8", "MAMBA2/SD/bfloat16/float32"}) {
    EXPECT_TRUE(isCompressible(specOfParts(1, {{"k", 1, 64, format}}))) << format;
  }
  for (auto const* format : {"", "/", "fp16", "int8", "nvfp4", "uint8/fp8_e5m2", "xbf16"}) {
    EXPECT_FALSE(isCompressible(specOfParts(1, {{"k", 1, 64, format}}))) << format;
  }
  EXPECT_FALSE(isCompressible(specOfParts(1, {{"k", 1, 18, "bf16"}})));
}

TEST(GpuCodec, KeepsEveryPatternAndAwkwardLengthsToAndFromTheCpu) {
  KVFERRY_NEEDS_GPU();
  Processor cpu;
  Processor gpu{Copier::create(Memory::cuda(0)), Memory::cuda(0)};
  checkEveryPattern(cpu, gpu);
  checkEveryPattern(gpu, cpu);
  checkAwkwardLengths(cpu, gpu, 30);
  checkAwkwardLengths(gpu, cpu, 30);
  checkSizes(gpu);
}

TEST(GpuCodec, RefusesAWrongLengthOffsetOrCount) {
  KVFERRY_NEEDS_GPU();
  Processor gpu{Copier::create(Memory::cuda(0)), Memory::cuda(0)};
  checkMalformed(gpu);
}

}  // namespace
}  // namespace kvferry::test
