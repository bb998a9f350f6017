// Both ends of a TCP channel on this thread, with chunks that are changed piece by piece on their way.

#include <gtest/gtest.h>

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <deque>
#include <random>
#include <utility>

#include "kvferry/detail/socket.hpp"
#include "kvferry/detail/transport.hpp"

namespace kvferry::test {
namespace {

using detail::Channel;

/// Adds `step` times its position to each byte that it is shown, so a byte shown twice, late or never comes out wrong.
struct Chunk final : detail::WireCompletion {
  Chunk(std::vector<std::byte> bytes, std::size_t step) : slot(std::move(bytes)), step(step) {}

  void onPiece(std::span<std::byte> piece, Bytes bytes) override {
    if (throws && pieces == 1) throw Error(ErrorCode::System, "the second piece is refused");
    for (auto& byte : piece) byte = static_cast<std::byte>(static_cast<std::size_t>(byte) + step * (shown++ % 251));
    announced = bytes;
    ++pieces;
  }

  void onWireDone(Bytes bytes, std::optional<Error> const& failure) override {
    moved = bytes;
    error = failure;
  }

  std::vector<std::byte> slot;
  std::size_t step;
  bool throws = false;
  Bytes shown = 0;
  Bytes announced = 0;
  unsigned pieces = 0;
  std::optional<Bytes> moved;
  std::optional<Error> error;
};

/// The parameter is whether the slots serve a GPU.
class TcpPieces : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    auto const eventsFor = [this](std::shared_ptr<Channel> const& other) {
      return Channel::Events{[this, &other](std::string bytes) { signals_.emplace_back(&other, std::move(bytes)); },
                             [this](Channel::Ready const&) { ++ready_; }, [](Error const&) {}};
    };
    sending_ = transport_->open(Channel::End::Sending, 1, eventsFor(receiving_));
    receiving_ = transport_->open(Channel::End::Receiving, 1, eventsFor(sending_));
    receiving_->dial(listener_.address());

    detail::FileDescriptor socket;
    detail::DataPreface preface;
    ASSERT_TRUE(runUntil([&] { return static_cast<bool>(socket = listener_.accept().socket); }));
    ASSERT_TRUE(runUntil([&] { return ::recv(socket.get(), &preface, sizeof preface, 0) == sizeof preface; }));
    transport_->adopt(preface, std::move(socket));
    ASSERT_TRUE(runUntil([&] { return ready_ == 2; }));
  }

  bool runUntil(auto const& holds) {
    for (auto const deadline = Clock::now() + std::chrono::seconds(60); Clock::now() < deadline;) {
      if (holds()) return true;
      transport_->progress(0);
      for (auto const& [channel, bytes] : std::exchange(signals_, {})) (*channel)->onSignal(bytes);
    }
    return false;
  }

  detail::WireBuffer bufferOf(Chunk& chunk) const {
    return {.data = chunk.slot.data(), .capacity = chunk.slot.size(), .servesGpu = GetParam()};
  }

  std::vector<std::pair<std::shared_ptr<Channel> const*, std::string>> signals_;
  int ready_ = 0;
  detail::Listener listener_{{"127.0.0.1"}, false};
  std::unique_ptr<detail::Transport> transport_ = detail::makeTcpTransport({.wake = [](unsigned) {}});
  std::shared_ptr<Channel> sending_;
  std::shared_ptr<Channel> receiving_;
};

TEST_P(TcpPieces, EachByteIsShownOnceAndInOrderAtBothEnds) {
  constexpr Bytes kSpare = 100;
  constexpr std::array<Bytes, 7> kSizes{2_MiB + 16, 1, 0, 512_KiB, 512_KiB + 1, 63, 9_MiB + 5};
  std::minstd_rand random(1);
  std::deque<Chunk> sent;
  std::deque<Chunk> arrived;
  std::vector<std::vector<std::byte>> expected;
  for (std::size_t tag = 0; tag < kSizes.size(); ++tag) {
    std::vector<std::byte> bytes(kSizes.at(tag) + kSpare);
    std::ranges::generate_n(bytes.begin(), std::ssize(bytes) - kSpare,
                            [&] { return static_cast<std::byte>(random()); });
    expected.push_back(bytes);
    auto& from = sent.emplace_back(bytes, 1);
    auto& to = arrived.emplace_back(std::vector<std::byte>(bytes.size()), 255);
    sending_->send(0, tag, bufferOf(from), kSizes.at(tag), from);
    receiving_->receive(0, tag, bufferOf(to), to);
  }
  ASSERT_TRUE(runUntil([&] { return arrived.back().moved && sent.back().moved; }));
  for (std::size_t tag = 0; tag < kSizes.size(); ++tag) {
    SCOPED_TRACE(tag);
    EXPECT_TRUE(arrived[tag].slot == expected[tag]);
    for (auto const* chunk : {&sent[tag], &arrived[tag]}) {
      EXPECT_EQ(chunk->moved, kSizes.at(tag));
      EXPECT_EQ(chunk->shown, kSizes.at(tag));
      EXPECT_EQ(chunk->announced, kSizes.at(tag));
      EXPECT_GE(chunk->pieces, kSizes.at(tag) / 512_KiB);
    }
  }
}

TEST_P(TcpPieces, APieceThatIsRefusedIsNeverSent) {
  Chunk from(std::vector<std::byte>(2_MiB), 1);
  Chunk to(std::vector<std::byte>(2_MiB), 255);
  from.throws = true;
  receiving_->receive(0, 0, bufferOf(to), to);
  sending_->send(0, 0, bufferOf(from), 2_MiB, from);
  ASSERT_TRUE(runUntil([&] { return from.error && to.error; }));
  EXPECT_EQ(from.error->code(), ErrorCode::System);
  EXPECT_LE(to.shown, from.shown);
}

INSTANTIATE_TEST_SUITE_P(Slots, TcpPieces, testing::Bool());

}  // namespace
}  // namespace kvferry::test
