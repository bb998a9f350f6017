#include "service/piece_copier.hpp"

#include <gtest/gtest.h>

#include <future>
#include <thread>

#include "kvcache/plan/emulated_gpu.hpp"
#include "support/test_pool.hpp"

namespace kvferry::test {
namespace {

/// Fails every copy, and holds `life` until it is destroyed.
class FailingCopier final : public detail::Copier {
 public:
  explicit FailingCopier(std::shared_ptr<void> life) : life_(std::move(life)) {}

  bool hasRoom() override { return true; }
  void add(detail::Copy const& /*copy*/, std::uint64_t /*cookie*/, unsigned /*maxSms*/) override {}
  void flush() override { throw Error(ErrorCode::OutOfMemory, "cannot launch a copy"); }
  std::optional<Done> poll() override { return std::nullopt; }

 private:
  std::shared_ptr<void> life_;
};

/// The first copier's second launch is refused, with an error after which the server goes on.
class RefusedLaunch : public testing::Test {
 protected:
  static constexpr std::uint32_t kTokens = 40;
  static constexpr Bytes kCellBytes = 16;

  void TearDown() override {
    reactor_.stop();
    thread_.join();
  }

  /// Copies the pattern of `request` into the blocks, as one piece.
  std::optional<ErrorCode> upload(std::uint64_t request) { return upload(request, blocks_); }

  std::optional<ErrorCode> upload(std::uint64_t request, std::shared_ptr<Blocks const> blocks) {
    std::vector<std::byte> piece(2 * kCellBytes * kTokens);
    for (std::uint32_t i = 0; i < 2 * kTokens; ++i) {
      writePattern(&piece[i * kCellBytes], kCellBytes, request, {.part = i / kTokens, .token = i % kTokens});
    }
    std::vector<server::ShardCursor::Run> runs;
    EXPECT_EQ(server::ShardCursor(pool_.layout(), *blocks_, 0, 0).next(runs), piece.size());

    auto const code = std::make_shared<std::promise<std::optional<ErrorCode>>>();
    auto result = code->get_future();
    auto const done = [code](std::optional<Error> const& failure) {
      code->set_value(failure ? std::optional(failure->code()) : std::nullopt);
    };
    copier_.add({server::PieceCopier::Direction::IntoPool, std::move(blocks), runs, piece.data(), done});
    return result.get();
  }

  std::unique_ptr<detail::Copier> makeCopier() {
    ++made_;
    if (replacement_) return std::move(replacement_);
    if (made_ == refusedCopier_) throw Error(ErrorCode::OutOfMemory, "cannot allocate the tables");
    return makeEmulatedGpuCopier(64_KiB, made_ == 1 ? 2 : 0);
  }

  int made_ = 0;
  int refusedCopier_ = 0;
  std::unique_ptr<detail::Copier> replacement_;
  TestPool pool_{CacheSpec::fromModel("layers=1,kv_heads=1,head_size=8"), {}};
  std::shared_ptr<Blocks const> blocks_ = std::make_shared<Blocks>(pool_.allocate(kTokens));
  server::Reactor reactor_;
  server::PieceCopier copier_{reactor_, pool_.layout(), [this](Memory) { return makeCopier(); }};
  server::Subscription keepRunning_ = reactor_.after(std::chrono::hours(1), [] {});
  std::thread thread_{[this] { reactor_.run(); }};
};

TEST_F(RefusedLaunch, LaterPiecesAreWholeWhenTheyAreReported) {
  EXPECT_EQ(upload(1), std::nullopt);
  EXPECT_EQ(upload(2), ErrorCode::OutOfMemory);
  for (std::uint64_t request = 3; request < 8; ++request) {
    ASSERT_EQ(upload(request), std::nullopt);
    ASSERT_TRUE(pool_.holdsOnly(*blocks_, request)) << "request " << request;
  }
}

TEST_F(RefusedLaunch, ACopierThatCannotBeReplacedFailsOnlyThatPiece) {
  refusedCopier_ = 2;
  EXPECT_EQ(upload(1), std::nullopt);
  EXPECT_EQ(upload(2), ErrorCode::OutOfMemory);
  EXPECT_EQ(upload(3), ErrorCode::OutOfMemory);
  EXPECT_TRUE(pool_.holdsOnly(*blocks_, 1));
  EXPECT_EQ(upload(4), std::nullopt);
  EXPECT_TRUE(pool_.holdsOnly(*blocks_, 4));
}

TEST_F(RefusedLaunch, TheFailedCopierIsGoneBeforeItsBlocksAreLetGo) {
  auto life = std::make_shared<int>();
  std::optional<bool> wasGone;
  auto const onRelease = [&wasGone, copier = std::weak_ptr(life)](Blocks const*) { wasGone = copier.expired(); };
  replacement_ = std::make_unique<FailingCopier>(std::move(life));

  EXPECT_EQ(upload(1), std::nullopt);
  EXPECT_EQ(upload(2), ErrorCode::OutOfMemory);
  EXPECT_EQ(upload(3, {blocks_.get(), onRelease}), ErrorCode::OutOfMemory);
  EXPECT_EQ(wasGone, true);
}

}  // namespace
}  // namespace kvferry::test
