// What someone on the path between two nodes can read and change.

#include <fmt/ranges.h>

#include <numeric>

#include "kvferry/detail/chunk_cipher.hpp"
#include "tcp/framing.hpp"
#include "transceiver/api/relayed_pair.hpp"

namespace kvferry::test {
namespace {

class Encryption : public RelayedPair {
 protected:
  /// How many of one request's 32-byte samples a capture of its transfer holds.
  std::size_t samplesSeen(bool expectsEncrypted, Tokens tokens = 64) {
    EXPECT_EQ(start().encrypted, expectsEncrypted);
    auto const source = context->filled(tokens, kPattern);
    auto const offered = context->node.offer("captured", source);
    auto const fetched = fetch(offered);
    EXPECT_TRUE(arrives(fetched));
    EXPECT_EQ(outcomeOf(fetched).route.encrypted, expectsEncrypted);
    EXPECT_EQ(outcomeOf(offered).route.encrypted, expectsEncrypted);
    for (auto const* side : {&context, &generation}) {
      EXPECT_EQ((*side)->node.status().peers.at(0).route.encrypted, expectsEncrypted);
    }

    auto const capture = relay.takeCapture();
    EXPECT_GT(capture.size(), tokens * 2_KiB);
    std::size_t seen = 0;
    for (auto const& region : context->pool.layout().groups[0].regions) {
      for (auto const block : source.tables[0].ids) {
        std::string_view const sample(static_cast<char const*>(region.base) + block * region.blockStride, 32);
        seen += capture.find(sample) != std::string::npos ? 1 : 0;
      }
    }
    return seen;
  }

  /// A fetch whose third chunk is changed must fail, and the next one must work.
  void expectCorrupt(std::function<void(Relay::Chunk&, Relay::Chunk const& earlier)> const& change,
                     std::string_view phrase) {
    start();
    relay.onChunk([&change, count = 0, earlier = Relay::Chunk()](Relay::Chunk& chunk) mutable {
      if (++count == 3) change(chunk, earlier);
      earlier = chunk;
    });
    auto const offered = offer(400);
    EXPECT_TRUE(failsWith(fetch(offered), ErrorCode::Corrupt, {phrase}));
    relay.onChunk({});
    EXPECT_TRUE(arrives(fetch(offered)));
  }
};

TEST_F(Encryption, ACaptureShowsNoCacheBytes) { EXPECT_EQ(samplesSeen(true), 0U); }

TEST_F(Encryption, ACaptureShowsNoCacheBytesOfChunksThatGoInSeveralPieces) {
  contextOptions.chunkBytes = generationOptions.chunkBytes = 2_MiB;
  EXPECT_EQ(samplesSeen(true, 400), 0U);
}

TEST_F(Encryption, ALinkThatBothTrustGoesInClear) {
  contextOptions.trustedLinks = generationOptions.trustedLinks = {Link::Tcp};
  EXPECT_EQ(samplesSeen(false), 32U);
}

TEST_F(Encryption, TheSendersTrustAloneIsNotEnough) {
  contextOptions.trustedLinks = {Link::Tcp};
  generationOptions.trustedLinks = {Link::Rdma};
  EXPECT_EQ(samplesSeen(true), 0U);
}

TEST_F(Encryption, TheReceiversTrustAloneIsNotEnough) {
  generationOptions.trustedLinks = {Link::Tcp};
  EXPECT_EQ(samplesSeen(true), 0U);
}

TEST_F(Encryption, AFlippedBitIsCorrupt) {
  expectCorrupt([](auto& chunk, auto const&) { chunk.bytes[100] ^= 1; }, "altered or replaced");
}

TEST_F(Encryption, AFlippedBitOfTheAuthenticatorIsCorrupt) {
  expectCorrupt([](auto& chunk, auto const&) { chunk.bytes.back() ^= 1; }, "altered or replaced");
}

TEST_F(Encryption, AFlippedBitOfTheHeaderIsCorrupt) {
  expectCorrupt([](auto& chunk, auto const&) { chunk.header[8] ^= 1; }, "header was damaged");
}

TEST_F(Encryption, AChunkUnderAnothersHeaderIsCorrupt) {
  expectCorrupt([](auto& chunk, auto const& earlier) { chunk.bytes = earlier.bytes; }, "altered or replaced");
}

TEST_F(Encryption, AChunkThatIsEmptiedIsCorrupt) {
  generationOptions.checksum = true;  // The sender's checksum of it still comes.
  auto const empty = [](Relay::Chunk& chunk, auto const&) {
    auto const header = detail::transport::tcp::ChunkHeader::of(chunk.tag, 0);
    chunk = {chunk.tag, std::string(reinterpret_cast<char const*>(&header), sizeof header)};
  };
  expectCorrupt(empty, "arrived empty");
}

TEST_F(Encryption, AReplayedChunkIsCorrupt) {
  contextOptions.lanes = 1;
  expectCorrupt([](auto& chunk, auto const& earlier) { chunk = earlier; }, "came twice");
}

TEST_F(Encryption, EachConnectionHasItsOwnKeys) {
  std::vector<std::string> firstChunks;
  relay.onChunk([&](Relay::Chunk& chunk) {
    if (chunk.tag == 0) firstChunks.push_back(chunk.bytes);
  });
  start();
  generation.emplace(smallSpec(), PoolOptions{}, generationOptions).node.probe(relay.address(), kPatience);
  relay.onChunk({});
  ASSERT_EQ(firstChunks.size(), 2U);
  EXPECT_NE(firstChunks[0].substr(0, 32), firstChunks[1].substr(0, 32));
}

TEST(EncryptionOverUcx, CoversTcpAndLeavesSharedMemoryAlone) {
  for (auto const path : {Path::UcxTcp, Path::Ucx}) {
    TransceiverOptions const options{.path = path, .secrets = {std::string(32, 's')}};
    TestNode context(smallSpec(), {}, options);
    TestNode generation(smallSpec(), {}, options);
    auto const destination = generation.pool.allocate(500);
    auto const fetch = generation.node.fetch(context.node.offer("id", context.filled(500, 1)).ticket(), destination);
    EXPECT_TRUE(succeeds(fetch));
    EXPECT_TRUE(generation.pool.holdsOnly(destination, 1));
    EXPECT_EQ(outcomeOf(fetch).route.encrypted, path == Path::UcxTcp);
  }
}

/// The expected bytes are from Python's cryptography package, by the recipe in docs/protocol.md.
TEST(ChunkCipher, HasItsFrozenBytes) {
  detail::ChunkCipher::Secret secret{};
  std::iota(secret.begin(), secret.end(), 0);
  detail::ChunkCipher const cipher(secret);
  std::string chunk = "twenty bytes of text" + std::string(detail::ChunkCipher::kOverhead, '\0');
  cipher.encrypt(258, std::as_writable_bytes(std::span(chunk)));
  EXPECT_EQ(fmt::format("{:02x}", fmt::join(std::vector<std::uint8_t>(chunk.begin(), chunk.end()), "")),
            "6a8759877d01b548b7d21612c36fe0679576d2dfa7a4e8da8692bed3d6556ad7b75dfa53");
  auto copy = chunk;
  EXPECT_FALSE(cipher.decrypt(259, std::as_writable_bytes(std::span(copy))));
  EXPECT_TRUE(cipher.decrypt(258, std::as_writable_bytes(std::span(chunk))));
  EXPECT_TRUE(chunk.starts_with("twenty bytes of text"));
}

TEST(ChunkCipher, GivesTheSameInPiecesOfAnySize) {
  using Pass = detail::ChunkCipher::Pass;
  detail::ChunkCipher const cipher({1, 2, 3});
  std::vector const clear(100, std::byte{7});
  auto whole = clear;
  cipher.encrypt(5, whole);
  for (std::size_t step = 1; step <= clear.size(); ++step) {
    SCOPED_TRACE(step);
    auto const pass = [&](Pass::Kind kind, std::span<std::byte> chunk) {
      Pass each(cipher, kind, 5, chunk.size());
      for (std::size_t at = 0; at < chunk.size(); at += step) {
        EXPECT_FALSE(each.succeeded());
        each.apply(chunk.subspan(at, std::min(step, chunk.size() - at)));
      }
      return each.succeeded();
    };
    auto chunk = clear;
    EXPECT_TRUE(pass(Pass::Kind::Encrypt, chunk));
    EXPECT_EQ(chunk, whole);
    EXPECT_TRUE(pass(Pass::Kind::Decrypt, chunk));
    EXPECT_TRUE(std::equal(clear.begin(), clear.end() - detail::ChunkCipher::kOverhead, chunk.begin()));
    chunk = whole;
    chunk[step - 1] ^= std::byte{1};
    EXPECT_FALSE(pass(Pass::Kind::Decrypt, chunk));
  }
}

}  // namespace
}  // namespace kvferry::test
