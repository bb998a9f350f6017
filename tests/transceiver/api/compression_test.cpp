#include <deque>

#include "machine/fetch/codec_choice.hpp"
#include "support/values.hpp"
#include "transceiver/api/pair.hpp"

namespace kvferry::test {
namespace {

using detail::transceiver::CodecChoice;
using detail::transceiver::Job;

class Compressed : public PairTest {
 protected:
  /// Moves normally distributed values between two orders and block sizes, and returns how many times they shrank.
  double ratio(Tokens tokens, Tokens crossTokens = 0) {
    generationPool.order = MemoryOrder::PartsInCell;
    generationPool.blockSize = 32;
    start();
    auto const source = context->pool.allocate(tokens, crossTokens);
    auto const destination = generation->pool.allocate(tokens, crossTokens);
    writeCells(context->pool, source, normalValues(readCells(context->pool, source).size(), "bf16", 1));
    auto const offer = context->node.offer(newTransferId(), source);
    auto const fetch = generation->node.fetch(offer.ticket(), destination);
    EXPECT_TRUE(succeeds(fetch) && succeeds(offer));
    EXPECT_TRUE(readCells(generation->pool, destination) == readCells(context->pool, source));
    EXPECT_TRUE(generation->pool.isPoisonOutside({destination}));
    generation->pool.release(destination);
    auto const outcome = outcomeOf(fetch);
    EXPECT_EQ(outcomeOf(offer).wireBytes, outcome.wireBytes);
    EXPECT_EQ(generation->node.status().fetches.wireBytes, outcome.wireBytes);
    return static_cast<double>(outcome.bytes) / static_cast<double>(outcome.wireBytes);
  }
};

INSTANTIATE_TEST_SUITE_P(On, Compressed, everyArrangement(), testing::PrintToStringParamName());

TEST_P(Compressed, OnAtEitherEndShrinksStagedChunksAndOffAtEitherWins) {
  using enum Compression;
  contextOptions.chunkBytes = generationOptions.chunkBytes = 128_KiB;
  for (auto const& [sender, receiver] : {std::pair{On, Auto}, {Auto, On}, {On, Off}, {Off, On}}) {
    contextOptions.compression = sender;
    generationOptions.compression = receiver;
    generationOptions.checksum = sender == On;
    if (GetParam().path == Path::Direct || sender == Off || receiver == Off) {
      EXPECT_EQ(ratio(1000), 1.0);
    } else {
      EXPECT_GT(ratio(1000), 1.38);
    }
  }
}

TEST_P(Compressed, CarriesEveryKindOfGroupAndCellsThatPassThrough) {
  spec = hybridSpec();
  generationOptions.compression = Compression::On;
  EXPECT_EQ(ratio(333, 50) > 1.1, GetParam().path != Path::Direct);
}

TEST_P(Compressed, IsTheDefaultOnANetworkAndGivesWayToNoise) {
  if (GetParam().link != Link::Tcp) GTEST_SKIP() << "this is no network";
  EXPECT_GT(ratio(64), 1.3);
  auto const noise = transfer(2000);
  EXPECT_LE(noise.wireBytes, noise.bytes + noise.bytes / 200);
}

/// A channel with a window of eight chunks, which takes `plain` or `encoded` for each.
class ModelledChannel {
 public:
  /// Returns the rate, as a share of what the better choice would give.
  double run(unsigned chunks, Duration plain, Duration encoded, double ratio = 1.4) {
    auto const begin = now_;
    for (unsigned i = 0; i < chunks; ++i) {
      while (window_.size() < 8) {
        window_.push_back({.tag = tag_++, .bytes = 512_KiB});
        if (choice_.encodes()) window_.back().encodedLimit = 513_KiB;
        choice_.onAsked(window_.back(), now_);
      }
      auto& job = window_.front();
      job.copied = 0;
      job.wireBytes = job.encodedLimit ? static_cast<Bytes>(static_cast<double>(job.bytes) / ratio) : job.bytes;
      choice_.onDone(job, now_ += job.encodedLimit ? encoded : plain);
      window_.pop_front();
    }
    return std::chrono::duration<double>(chunks * std::min(plain, encoded)) / (now_ - begin);
  }

  void idle(Duration duration) {
    for (; !window_.empty(); window_.pop_front()) choice_.onDone(window_.front(), now_);
    now_ += duration;
  }

 private:
  CodecChoice choice_{Compression::Auto, /*startsEncoded=*/true};
  std::deque<Job> window_;
  std::uint64_t tag_ = 0;
  TimePoint now_;
};

TEST(AutoCompression, StaysOnWhereTheLinkIsTheLimit) { EXPECT_GT(ModelledChannel().run(400, 4200us, 3000us), 0.95); }
TEST(AutoCompression, GoesOffWhereTheCodecIsTheLimit) { EXPECT_GT(ModelledChannel().run(20'000, 100us, 200us), 0.95); }
TEST(AutoCompression, GoesOffAtOnceForNoise) { EXPECT_GT(ModelledChannel().run(400, 100us, 200us, 0.998), 0.95); }

TEST(AutoCompression, FollowsTheLinkAndTheDataAsTheyChange) {
  ModelledChannel channel;
  channel.run(100'000, 100us, 200us);
  EXPECT_GT(channel.run(4000, 4200us, 3000us), 0.95);
  channel.run(10'000, 100us, 200us);
  EXPECT_GT(channel.run(20'000, 100us, 200us), 0.95);
  channel.run(10'000, 4200us, 4300us, 0.998);
  channel.run(3000, 4200us, 3000us);
  EXPECT_GT(channel.run(2000, 4200us, 3000us), 0.95);
}

TEST(AutoCompression, DoesNotTimeThePausesBetweenTransfers) {
  ModelledChannel channel;
  double least = 1;
  for (int transfer = 0; transfer < 40; ++transfer) {
    auto const share = channel.run(200, 4200us, 3000us);
    least = std::min(least, share);
    channel.idle(transfer % 3 * 10s);
  }
  EXPECT_GT(least, 0.9);
}

}  // namespace
}  // namespace kvferry::test
