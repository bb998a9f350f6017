#include <gtest/gtest.h>

#include <future>

#include "harness/pattern.hpp"
#include "kvferry/detail/pool_layout.hpp"
#include "stand_in/link.hpp"
#include "support/expect.hpp"
#include "support/gpu.hpp"

namespace kvferry::benchmarks {
namespace {

using namespace std::chrono_literals;
using detail::Channel;
using test::eventually;
using test::isError;

/// A buffer, and how its operation ended.
struct WireSlot final : detail::WireCompletion {
  WireSlot(Memory memory, Bytes size, int fill) : allocation(detail::Allocation::plain(memory, size)) {
    std::vector<std::uint8_t> pattern(size);
    for (Bytes i = 0; i < size; ++i) pattern[i] = static_cast<std::uint8_t>(fill + i % 251);
    detail::copyBytes(allocation->data(), memory, pattern.data(), Memory::host(), size);
  }

  void onWireDone(Bytes given, std::optional<Error> const& failure) override {
    EXPECT_FALSE(bytes);
    bytes = given;
    error = failure;
  }

  detail::WireBuffer buffer() const { return {allocation->data(), allocation->size(), allocation->memory()}; }

  std::string read() const {
    std::string copy(allocation->size(), '\0');
    detail::copyBytes(copy.data(), Memory::host(), allocation->data(), allocation->memory(), copy.size());
    return copy;
  }

  std::shared_ptr<detail::Allocation> allocation;
  std::optional<Bytes> bytes;
  std::optional<Error> error;
};

class StandInChannels : public testing::TestWithParam<Memory> {
 protected:
  struct TestEnd {
    std::unique_ptr<detail::Transport> transport;
    std::shared_ptr<Channel> channel;
    std::string signal;
    std::optional<Channel::Ready> ready;
    std::optional<Error> failure;

    void open(Channel::End end, unsigned lanes) {
      channel = transport->open(end, lanes,
                                {[this](std::string bytes) { signal = std::move(bytes); },
                                 [this](Channel::Ready given) { ready = std::move(given); },
                                 [this](Error const& error) { failure = error; }});
    }
  };

  void SetUp() override {
    if (GetParam().isCuda()) {
      KVFERRY_NEEDS_GPU();
    }
    auto const factory = standInTransports(wire.emplace(GetParam()));
    for (auto* end : {&sender, &receiver}) end->transport = factory({2, GetParam(), [](unsigned) {}});
    connect(2);
  }

  void connect(unsigned senderLanes) {
    receiver.open(Channel::End::Receiving, 2);
    sender.open(Channel::End::Sending, senderLanes);
    receiver.channel->onSignal(sender.signal);
  }

  WireSlot& send(unsigned tag, Bytes bytes) {
    auto& slot = slots.emplace_back(GetParam(), std::max<Bytes>(bytes, 1), tag + 1);
    sender.channel->send(tag % 2, tag, slot.buffer(), bytes, slot);
    return slot;
  }

  WireSlot& receive(unsigned tag, Bytes room) {
    auto& slot = slots.emplace_back(GetParam(), room, 0);
    receiver.channel->receive(tag % 2, tag, slot.buffer(), slot);
    return slot;
  }

  WireSlot const& await(WireSlot const& slot) {
    EXPECT_TRUE(eventually([&] {
      for (auto const* end : {&sender, &receiver}) {
        for (unsigned lane = 0; end->transport && lane < 2; ++lane) end->transport->progress(lane);
      }
      return slot.bytes.has_value();
    }));
    return slot;
  }

  std::deque<WireSlot> slots;
  std::optional<StandInWire> wire;
  TestEnd sender;
  TestEnd receiver;
};

TEST_P(StandInChannels, MatchByTagInEitherOrderAndMoveEverySize) {
  for (auto const* end : {&sender, &receiver}) {
    EXPECT_EQ(end->ready.value().link, Link::Rdma);
    EXPECT_EQ(end->ready->gpuSlots, GetParam().isCuda());
  }
  // More chunks than the wire has buffers, and one that takes three.
  std::vector<Bytes> sizes{0, 1, 93, 8_MiB + 3};
  sizes.resize(80, 5000);
  std::vector<WireSlot*> sent(sizes.size());
  std::vector<WireSlot*> received;
  for (unsigned tag = 0; tag < sizes.size(); tag += 3) sent[tag] = &send(tag, sizes[tag]);
  for (unsigned tag = 0; tag < sizes.size(); ++tag) received.push_back(&receive(tag, sizes[tag] + 1));
  for (unsigned tag = sizes.size(); tag-- > 0;) {
    if (sent[tag] == nullptr) sent[tag] = &send(tag, sizes[tag]);
  }
  for (unsigned tag = 0; tag < sizes.size(); ++tag) {
    auto const size = sizes[tag];
    EXPECT_EQ(await(*sent[tag]).bytes, size);
    EXPECT_EQ(await(*received[tag]).bytes, size);
    EXPECT_FALSE(sent[tag]->error || received[tag]->error);
    EXPECT_TRUE(received[tag]->read() == sent[tag]->read().substr(0, size) + static_cast<char>(size % 251)) << tag;
  }
}

TEST_P(StandInChannels, ClosingFailsPendingAndLaterOperationsAtBothEnds) {
  auto const& unanswered = receive(0, 100);
  auto const& unasked = send(1, 100);
  receiver.channel->close();
  EXPECT_TRUE(isError(await(unanswered).error.value(), ErrorCode::Closed));
  EXPECT_TRUE(isError(await(receive(1, 100)).error.value(), ErrorCode::Closed));
  EXPECT_TRUE(isError(await(unasked).error.value(), ErrorCode::PeerLost));
  EXPECT_TRUE(isError(sender.failure.value(), ErrorCode::PeerLost));
  EXPECT_FALSE(receiver.failure);

  connect(2);
  send(0, 100);
  EXPECT_EQ(await(receive(0, 100)).bytes, 100);
}

TEST_P(StandInChannels, ABufferOnTheWireIsKeptUntilTheWireHasLeftIt) {
  std::promise<void> release;
  auto const blocker = slots.emplace_back(GetParam(), 2, 0).buffer();
  wire->carry({blocker.data, blocker.data + 1, 1, [held = release.get_future().share()](auto const&) { held.wait(); }});
  auto const& sent = send(0, 1000);
  auto const& received = receive(0, 1000);
  receiver.channel->close();
  EXPECT_FALSE(receiver.transport->progress(0));
  auto destroyed = std::async(std::launch::async, [&] { sender.transport.reset(); });
  EXPECT_EQ(destroyed.wait_for(20ms), std::future_status::timeout);

  release.set_value();
  destroyed.get();
  EXPECT_TRUE(isError(await(received).error.value(), ErrorCode::Closed));
  EXPECT_FALSE(sent.bytes);
}

TEST_P(StandInChannels, RefuseAChunkLargerThanItsSlotOtherLanesAndAWrongSignal) {
  auto const& small = receive(0, 1000);
  auto const before = small.read();
  send(0, 1001);
  EXPECT_TRUE(isError(await(small).error.value(), ErrorCode::Protocol, {"1001", "1000"}));
  EXPECT_EQ(small.read(), before);

  connect(1);
  for (auto const* end : {&sender, &receiver}) EXPECT_TRUE(isError(end->failure.value(), ErrorCode::Mismatch));

  receiver.open(Channel::End::Receiving, 2);
  receiver.channel->onSignal("{}");
  EXPECT_TRUE(isError(receiver.failure.value(), ErrorCode::Protocol));
}

constexpr Tokens kLinkTokens = 1024;

struct LinkedNode {
  LinkedNode(StandInLink& link, Memory memory) : node(link.transceiver(makeLayout(memory), {.chunkBytes = 64_KiB})) {
    for (BlockId id = 0; id < static_cast<BlockId>(kLinkTokens / 16); ++id) blocks.tables[0].ids.push_back(id * 5 % 64);
  }

  static Layout makeLayout(Memory memory) {
    auto const spec = CacheSpec::attention(4, 4, 32, KvDtype::Bf16);
    detail::PoolShape const shape{.blockSize = 16, .blocks = {kLinkTokens / 16}};
    auto pool = detail::Allocation::plain(memory, detail::poolBytes(spec, {}, 0, shape));
    auto layout = detail::layOutPool(spec, {}, 0, shape, memory, pool->data());
    layout.owner = std::move(pool);
    return layout;
  }

  RequestCells cells() const { return RequestCells::of(node.layout(), blocks, {}); }

  Transceiver node;
  DataPattern pattern{node.layout(), CacheValues::load("normal")};
  Blocks blocks{.tokens = kLinkTokens, .tables = {{}}};
};

class StandInTransfers : public testing::TestWithParam<Memory> {};

TEST_P(StandInTransfers, SurviveACancelAndEndWithTheSender) {
  if (GetParam().isCuda()) {
    KVFERRY_NEEDS_GPU();
  }
  StandInLink link(GetParam(), 100us);
  LinkedNode from(link, GetParam());
  LinkedNode to(link, GetParam());
  from.pattern.write(from.cells());
  auto const fetchHalf = [&](Transfer& offer) {
    to.pattern.poison(to.cells());
    offer.markReady({.layers = Range{0, 2}});
    auto fetch = to.node.fetch(offer.ticket(), to.blocks);
    EXPECT_TRUE(eventually([&] { return to.pattern.countWrong(to.cells()) < to.pattern.bytesOf(to.cells()) * 3 / 4; }));
    return fetch;
  };

  auto offer = from.node.offer("first", from.blocks, {.streaming = true});
  auto cancelled = fetchHalf(offer);
  cancelled.cancel();
  EXPECT_TRUE(isError(cancelled.wait(30s).value().error.value(), ErrorCode::Cancelled));

  offer.markReady({.layers = Range{2, 4}});
  auto const outcome = to.node.fetch(offer.ticket(), to.blocks).wait(30s).value();
  EXPECT_TRUE(outcome.ok()) << outcome.error->what();
  EXPECT_EQ(outcome.route.link, Link::Rdma);
  EXPECT_EQ(to.pattern.countWrong(to.cells()), 0);

  auto unfinished = from.node.offer("second", from.blocks, {.streaming = true});
  auto orphan = fetchHalf(unfinished);
  from.node.close();
  EXPECT_FALSE(orphan.wait(30s).value().ok());
}

std::string nameOfMemory(testing::TestParamInfo<Memory> const& test) { return test.param.isCuda() ? "Gpu" : "Host"; }

INSTANTIATE_TEST_SUITE_P(, StandInChannels, testing::Values(Memory::host(), Memory::cuda(0)), nameOfMemory);
INSTANTIATE_TEST_SUITE_P(, StandInTransfers, testing::Values(Memory::host(), Memory::cuda(0)), nameOfMemory);

}  // namespace
}  // namespace kvferry::benchmarks
