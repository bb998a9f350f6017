#include "kvferry/detail/cuda.hpp"
#include "support/nodes.hpp"

namespace kvferry::test {
namespace {

class BadInput : public testing::Test {
 protected:
  /// Whatever was refused, both nodes still work and hold nothing.
  void TearDown() override {
    auto const destination = generation.pool.allocate(20);
    auto const offer = context.node.offer("afterwards", context.filled(20, 9));
    EXPECT_TRUE(succeeds(generation.node.fetch(offer.ticket(), destination)));
    EXPECT_TRUE(generation.pool.holdsOnly(destination, 9));
    EXPECT_TRUE(settles(context.node) && settles(generation.node));
  }

  /// What a fetch from a node with this spec and block size fails with.
  Error refusal(CacheSpec const& theirs, CacheSpec const& ours, std::uint32_t theirBlockSize = 16) {
    TestNode sender(theirs, {.blockSize = theirBlockSize}, options);
    TestNode receiver(ours, {}, options);
    auto const destination = receiver.pool.allocate(32);
    auto const outcome =
        outcomeOf(receiver.node.fetch(sender.node.offer("x", sender.filled(32, 1)).ticket(), destination));
    EXPECT_TRUE(receiver.pool.isPoisoned(destination));
    return outcome.error.value();
  }

  TransceiverOptions const options = smallOptions(Path::Direct);
  TestNode context{smallSpec(), {}, options};
  TestNode generation{smallSpec(), {}, options};
};

TEST_F(BadInput, UnlikeModelsAreRefusedWithBothValues) {
  auto const ours = smallSpec();
  auto theirs = ours;
  theirs.model = "another-model";
  EXPECT_TRUE(isError(refusal(theirs, ours), ErrorCode::Mismatch, {"another-model", ours.model}));

  theirs = ours;
  theirs.revision = "step-2000";
  EXPECT_TRUE(isError(refusal(theirs, ours), ErrorCode::Mismatch, {"revision", "step-2000"}));

  theirs = ours;
  theirs.groups[0].parts[0].format = "fp16";
  EXPECT_TRUE(isError(refusal(theirs, ours), ErrorCode::Mismatch, {"fp16", "bf16"}));

  theirs = ours;
  theirs.groups[0].tiled = true;
  EXPECT_TRUE(isError(refusal(theirs, theirs, 32), ErrorCode::Mismatch, {"tiles", "32", "16"}));
}

TEST_F(BadInput, BlockTablesAreCheckedBeforeAnythingStarts) {
  auto const ticket = context.ticketFor("x", 40);
  auto const with = [](std::vector<BlockId> ids) { return Blocks{40, {{std::move(ids)}}}; };
  for (auto const& call :
       std::vector<std::function<void(Blocks)>>{[&](Blocks b) { context.node.offer("x", std::move(b)); },
                                                [&](Blocks b) { generation.node.fetch(ticket, std::move(b)); }}) {
    EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"64"}, [&] { call(with({0, 64, 2})); }));
    EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"block"}, [&] { call(with({0, kNoBlock, 2})); }));
    EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"block"}, [&] { call(with({0, 1})); }));
    EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"0 block tables"}, [&] { call(Blocks{40}); }));
  }
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"block 5", "repeated"},
                     [&] { generation.node.fetch(ticket, with({5, 1, 5})); }));
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"skip 41"},
                     [&] { generation.node.fetch(ticket, with({0, 1, 2}), {.skipTokens = 41}); }));

  auto const writing = generation.node.fetch(ticket, with({5, 1, 2}));
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"block 2", "another fetch"},
                     [&] { generation.node.fetch(context.ticketFor("y", 40), with({7, 8, 2})); }));
  writing.cancel();
  EXPECT_TRUE(failsWith(writing, ErrorCode::Cancelled));
}

TEST_F(BadInput, AClashAnywhereInATableClaimsNothing) {
  auto const fetch = [&](std::vector<BlockId> ids) {
    Tokens const tokens = 16 * ids.size();
    return generation.node.fetch(context.ticketFor(newTransferId(), tokens), {tokens, {{std::move(ids)}}});
  };
  std::vector<BlockId> const free{63, 0, 31, 32, 1, 62, 9, 40, 7, 21};
  auto const writing = fetch({33});
  for (std::size_t entry = 1; entry < free.size(); ++entry) {
    auto ids = free;
    ids[entry] = 33;
    EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"block 33", "another fetch"}, [&] { fetch(ids); }));
    ids[entry] = ids[entry - 1];
    EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"repeated"}, [&] { fetch(ids); }));
  }
  for (auto const& transfer : {writing, fetch(free)}) {
    transfer.cancel();
    EXPECT_TRUE(failsWith(transfer, ErrorCode::Cancelled));
  }
}

TEST_F(BadInput, AnIdServesOneOffer) {
  auto const blocks = context.filled(10, 1);
  auto const offer = context.node.offer("twice", blocks);
  EXPECT_TRUE(throws(ErrorCode::DuplicateId, {"twice"}, [&] { context.node.offer("twice", blocks); }));
  offer.cancel();
  EXPECT_TRUE(failsWith(offer, ErrorCode::Cancelled));
  EXPECT_TRUE(failsWith(context.node.offer("twice", blocks), ErrorCode::DuplicateId, {"earlier offer"}));
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"transfer id"}, [&] { context.node.offer("a b", blocks); }));
}

TEST_F(BadInput, AnIdThatIsNeverOfferedTimesOut) {
  generation.node.probe(context.node.descriptor().address, kPatience);
  auto const fetch =
      generation.node.fetch(context.ticketFor("ghost", 10), generation.pool.allocate(10), {.timeout = 30ms});
  EXPECT_TRUE(failsWith(fetch, ErrorCode::Timeout, {"ghost", "has not offered"}));
}

TEST_F(BadInput, AFetchThatDiffersFromItsOfferFails) {
  auto source = context.filled(32, 1);
  source.tokenHash = 7;
  auto const offer = context.node.offer("x", source);
  auto longer = generation.pool.allocate(48);
  EXPECT_TRUE(throws(ErrorCode::Mismatch, {"32", "48"}, [&] { generation.node.fetch(offer.ticket(), longer); }));
  EXPECT_TRUE(failsWith(generation.node.fetch(context.ticketFor("x", 48), longer), ErrorCode::Mismatch, {"32", "48"}));

  auto other = generation.pool.allocate(32);
  other.tokenHash = 8;
  EXPECT_TRUE(
      failsWith(generation.node.fetch(offer.ticket(), other), ErrorCode::Mismatch, {"tokens are not the same"}));
  generation.node.release(offer.ticket());
}

TEST_F(BadInput, AMissingOrMisplacedRankIsNamed) {
  auto ticket = context.ticketFor("x", 10);
  auto const destination = generation.pool.allocate(10);
  ticket.ranks[0].topology.tp = 2;
  EXPECT_TRUE(throws(ErrorCode::Mismatch, {"rank 1", "tp=2"}, [&] { generation.node.fetch(ticket, destination); }));

  ticket.ranks.push_back(ticket.ranks[0]);
  ticket.ranks[1].rank = 1;
  EXPECT_TRUE(failsWith(generation.node.fetch(ticket, destination), ErrorCode::Mismatch, {"tp=2", "tp=1"}));
}

TEST_F(BadInput, AnUnreachablePeerIsNamed) {
  auto const ticket = TestNode(smallSpec(), {}, options).ticketFor("x", 10);
  auto const fetch = generation.node.fetch(ticket, generation.pool.allocate(10));
  EXPECT_TRUE(failsWith(fetch, ErrorCode::Unreachable, {ticket.ranks[0].address}));
  EXPECT_EQ(outcomeOf(fetch).error->remedy(), Remedy::Retry);
}

TEST_F(BadInput, NodesWithNoPathInCommonSaySo) {
  TestNode staged(smallSpec(), {}, smallOptions(Path::UcxTcp));
  auto const fetch = staged.node.fetch(context.ticketFor("x", 10), staged.pool.allocate(10));
  EXPECT_TRUE(failsWith(fetch, ErrorCode::Mismatch, {"no staged path", "ucx"}));
}

TEST_F(BadInput, StartUpProblemsThrow) {
  auto const start = [&](TransceiverOptions const& given) { Transceiver(context.pool.layout(), given); };
  auto const& taken = context.node.listenAddress();
  EXPECT_TRUE(throws(ErrorCode::System, {taken, "in use"}, [&] { start({.listen = taken}); }));
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"secret"}, [&] { start({.listen = "0.0.0.0:0"}); }));
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"no-such-nic"}, [&] { start({.dataInterface = "no-such-nic"}); }));
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"nccl", "GPU"}, [&] { start({.path = Path::Nccl}); }));
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"cell"}, [&] { start({.chunkBytes = 8}); }));
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"staging"}, [&] { start({.stagingBytes = 0, .fallbackBytes = 0}); }));

  auto layout = context.pool.layout();
  layout.memory = Memory::cuda(detail::cuda::deviceCount());
  EXPECT_TRUE(throws(ErrorCode::Unsupported, {"cuda"}, [&] { Transceiver{layout}; }));
}

TEST_F(BadInput, PastTheLimitOnTransfersTheRefusalIsImmediate) {
  TestNode small(smallSpec(), {}, {.path = Path::Direct, .maxTransfers = 2});
  auto const blocks = small.filled(10, 1);
  auto const first = small.node.offer("1", blocks);
  small.node.offer("2", blocks);
  EXPECT_TRUE(throws(ErrorCode::Busy, {"limit of 2"}, [&] { small.node.offer("3", blocks); }));
  first.cancel();
  ASSERT_TRUE(first.wait(kPatience));
  small.node.offer("3", blocks);
}

TEST(Tickets, MergeAndSurvivePrinting) {
  auto const topology = Topology::parse("tp=2");
  Ticket const zero{"id", 5, {{"[::1]:7400", topology, 0, 11}}};
  Ticket const one{"id", 5, {{"node-b.example:7401", topology, 1, ~std::uint64_t{0}}}};
  auto const merged = Ticket::merge(std::vector{one, zero, one});
  EXPECT_EQ(merged.ranks, (std::vector{zero.ranks[0], one.ranks[0]}));
  EXPECT_EQ(Ticket::parse(" " + merged.toString() + "\r\n"), merged);
  EXPECT_EQ(Descriptor::parse(one.ranks[0].toString()), one.ranks[0]);

  auto other = one;
  other.tokens = 6;
  EXPECT_TRUE(throws(ErrorCode::Mismatch, {"5 tokens", "6"}, [&] { Ticket::merge(std::vector{zero, other}); }));
  auto const text = merged.toString();
  for (std::size_t size = 0; size < text.size(); ++size) {
    EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"not a ticket"}, [&] { Ticket::parse(text.substr(0, size)); }));
  }
}

}  // namespace
}  // namespace kvferry::test
