#include "transceiver/protocol/fixture.hpp"
#include "transceiver/protocol/release_0_1_0.hpp"
#include "transceiver/protocol/samples.hpp"

namespace kvferry::test {
namespace {

using namespace wire;

/// A mock context rank against a real generation node.
class MockSender : public WithBystander {
 protected:
  explicit MockSender(bool checksum = false) : WithBystander(checksum) { source.fill(offered, kPattern); }

  Transfer fetch() {
    return generation.fetch({"request", kTokens, {peer.identity.descriptor}},
                            received.emplace_back(destination.allocate(kTokens)));
  }

  /// Both answer a new connection, up to its first fetch.
  void serveDirect() {
    peer.expect<Hello>();
    peer.send(Welcome{1, peer.identity, pool_->reference()});
    attempt = peer.expect<Fetch>().attempt;
  }
  void serveStaged() {
    peer.expect<Hello>();
    peer.send(Welcome{1, peer.identity, "", "it is a mock"});
    EXPECT_EQ(peer.expect<Open>().lanes, 1U);
    peer.openChannel(detail::Channel::End::Sending);
    attempt = peer.expect<Fetch>().attempt;
  }

  Grant grant() const { return {attempt, {kTokens, kTokens}, offered.tables}; }

  /// Grants the fetch and packs its two chunks, which `damage` may change after their checksums were taken.
  void sendChunks(std::function<void(std::vector<std::vector<std::byte>>&)> const& damage) {
    peer.send(grant());
    std::vector const credits{peer.expect<Credit>(), peer.expect<Credit>()};
    std::vector chunks(2, std::vector<std::byte>(MockPeer::kChunkBytes));
    for (std::size_t i = 0; i < 2; ++i) {
      auto const checksum = copy(credits[i].boxes, blocks(), detail::Dense{chunks[i].data()});
      if (credits[i].checksum) peer.send(ChecksumReply{attempt, credits[i].tag, checksum});
    }
    damage(chunks);
    for (std::size_t i = 0; i < 2; ++i) peer.sendChunk(credits[i].tag, chunks[i]);
  }

  void answerAudit() {
    auto const audit = peer.expect<ChecksumRequest>();
    peer.send(ChecksumReply{attempt, audit.tag, copy(audit.boxes, blocks(), detail::Nowhere{})});
  }

  void confirmAndExpectSuccess(Transfer const& transfer) {
    peer.expect<Check>();
    EXPECT_FALSE(transfer.wait({})) << "it succeeded unconfirmed";
    peer.send(Confirm{attempt, "token"});
    auto const finish = peer.expect<Finish>();
    EXPECT_TRUE(finish.succeeded);
    EXPECT_EQ(finish.bytes, 8_KiB);
    ASSERT_TRUE(succeeds(transfer));
    EXPECT_EQ(peer.outcomeOf(transfer).payload, "token");
    EXPECT_TRUE(destination.holds(received.back(), kPattern));
  }

  testing::AssertionResult failsWith(Transfer const& transfer, ErrorCode code, std::string_view phrase) {
    auto const outcome = peer.outcomeOf(transfer);
    return outcome.error ? isError(*outcome.error, code, {phrase}) : testing::AssertionFailure() << "it succeeded";
  }

  /// `misbehave` runs on a new connection, once it has been asked for a fetch.
  void expectRefused(std::string_view phrase, std::function<void()> const& misbehave) {
    auto const transfer = fetch();
    serveDirect();
    misbehave();
    EXPECT_TRUE(failsWith(transfer, ErrorCode::Protocol, phrase));
    EXPECT_TRUE(isError(peer.farewell(), ErrorCode::Protocol, {phrase}));
  }

  detail::Paged blocks() const { return {&source.layout(), &offered}; }

  Blocks offered = source.allocate(kTokens);
  MockPeer peer{source.layout()};
  Attempt attempt = 0;

 private:
  std::unique_ptr<detail::Export> pool_ = detail::exportLayout(source.layout());
};

TEST_F(MockSender, OfALaterReleaseIsFetchedFrom) {
  peer.newer = true;
  auto const transfer = fetch();
  serveStaged();
  sendChunks([](auto&) {});
  confirmAndExpectSuccess(transfer);
}

TEST_F(MockSender, OfRelease010IsFetchedFromButVouchesForNothing) {
  auto& blocks = received.emplace_back(destination.allocate(kTokens));
  blocks.tokenDigest.emplace();
  auto const transfer = generation.fetch({"request", kTokens, {peer.identity.descriptor}}, blocks);
  peer.expect<Hello>();
  peer.sendFrame(fromHex(release_0_1_0::kWelcome));
  peer.expect<Open>();
  peer.openChannel(detail::Channel::End::Sending);
  attempt = peer.expect<Fetch>().attempt;
  sendChunks([](auto&) {});
  confirmAndExpectSuccess(transfer);
  EXPECT_FALSE(peer.outcomeOf(transfer).vouched);

  auto& keyed = received.emplace_back(destination.allocate(kTokens));
  keyed.inputKey = "cat";
  auto const second = generation.fetch({"second", kTokens, {peer.identity.descriptor}}, keyed);
  attempt = peer.expect<Fetch>().attempt;
  peer.send(grant());
  EXPECT_TRUE(failsWith(second, ErrorCode::Mismatch, "upgrade the context side"));
}

TEST_F(MockSender, WithNoVersionInCommonIsRefusedByName) {
  auto const transfer = fetch();
  peer.expect<Hello>();
  peer.send(Welcome{2, peer.identity});
  EXPECT_TRUE(failsWith(transfer, ErrorCode::Mismatch, "protocol version 2, and the generation side speaks 1 to 1"));
  peer.farewell();

  auto const second = fetch();
  peer.expect<Hello>();
  peer.send(Goodbye{"mismatch", "no protocol version in common"});
  EXPECT_TRUE(failsWith(second, ErrorCode::Mismatch, "no protocol version in common"));
}

TEST_F(MockSender, MustGreetOnceAndUsably) {
  auto const expectUnwelcome = [&](Message const& message, std::string_view phrase) {
    auto const transfer = fetch();
    peer.expect<Hello>();
    peer.send(message);
    EXPECT_TRUE(failsWith(transfer, ErrorCode::Protocol, phrase));
    peer.farewell();
  };
  auto identity = peer.identity;
  identity.lanes = 0;
  expectUnwelcome(Welcome{1, identity}, "0 lanes");
  identity = peer.identity;
  identity.chunkBytes = 31;
  expectUnwelcome(Welcome{1, identity}, "chunks of 31 bytes");
  expectUnwelcome(Signal{"{}"}, "no data channel");
  expectRefused("greeted twice", [&] { peer.send(Welcome{1, peer.identity}); });
}

TEST_F(MockSender, WhosePoolHasVanishedIsAMisconfigurationOnlyIfItStillAnswers) {
  auto demanding = options(false);
  demanding.path = Path::Direct;
  Transceiver direct(destination.layout(), demanding);
  auto const vanished = detail::exportLayout(source.layout())->reference();
  peer.answersPings = false;
  auto const fetchUntilAsked = [&] {
    auto transfer = direct.fetch({"request", kTokens, {peer.identity.descriptor}},
                                 received.emplace_back(destination.allocate(kTokens)));
    peer.expect<Hello>();
    peer.send(Welcome{1, peer.identity, vanished});
    peer.expect<Ping>();
    EXPECT_FALSE(transfer.wait({}));
    return transfer;
  };

  auto const fromTheLiving = fetchUntilAsked();
  peer.send(Pong{});
  EXPECT_TRUE(failsWith(fromTheLiving, ErrorCode::LinkRefused, "cannot be mapped"));
  peer.farewell();

  auto const fromTheDying = fetchUntilAsked();
  peer.send(Goodbye{"peer_lost", "it has died"});
  peer.expect<Hello>();
  peer.send(Goodbye{"peer_lost", "it is still dead"});
  EXPECT_TRUE(failsWith(fromTheDying, ErrorCode::PeerLost, "it is still dead"));
}

TEST_F(MockSender, WhosePoolCannotBeMappedIsStagedThoughLaterPingsAreUnanswered) {
  auto impatient = options(false);
  impatient.peerTimeout = 2s;
  Transceiver node(destination.layout(), impatient);
  peer.answersPings = false;
  node.fetch({"request", kTokens, {peer.identity.descriptor}}, received.emplace_back(destination.allocate(kTokens)));
  peer.expect<Hello>();
  peer.send(Welcome{1, peer.identity, "nowhere"});
  peer.expect<Ping>();
  peer.expect<Ping>();
  peer.answersPings = true;
  peer.send(Pong{});
  EXPECT_EQ(peer.expect<Open>().lanes, 1U);
}

TEST_F(MockSender, CannotPointOutsideItsPool) {
  using Tables = std::vector<BlockTable>;
  for (auto const& tables : {Tables{{{0, 64}}}, Tables{{{0, kNoBlock}}}, Tables{{{0, INT32_MIN}}}, Tables{{{0}}},
                             Tables{{{0, 1}, ~0U}}, Tables{}}) {
    expectRefused("block tables", [&] { peer.send(Grant{attempt, {kTokens, kTokens}, tables}); });
    EXPECT_TRUE(destination.isPoisoned(received.back()));
  }
}

TEST_F(MockSender, MaySendItsTablesInStretchesThatSplitABlock) {
  auto const& ids = offered.tables[0].ids;
  auto const transfer = fetch();
  serveDirect();
  peer.send(Grant{attempt, {kTokens, kTokens}, {{{ids[0]}}}, 3});
  peer.send(Segment{attempt, kTokens - 1, {{ids}}});
  peer.send(Segment{attempt, kTokens, {{{ids[1]}, 1}}});
  confirmAndExpectSuccess(transfer);
}

TEST_F(MockSender, MustSendStretchesInOrderAndInsideItsPool) {
  auto const expectUnusable = [&](std::string_view phrase, Tokens end, BlockTable const& table) {
    expectRefused(phrase, [&] {
      peer.send(Grant{attempt, {kTokens, kTokens}, offered.tables, 3});
      peer.send(Segment{attempt, end, {table}});
    });
  };
  expectUnusable("from token 3 to 3", 3, offered.tables[0]);
  expectUnusable("a stretch runs", kTokens + 1, offered.tables[0]);
  expectUnusable("block id 64", kTokens, {{0, 64}});
  expectUnusable("block 0 is needed", kTokens, {{0}, 1});
  expectRefused("from token 0 to 0", [&] { peer.send(Grant{attempt, {kTokens, kTokens}, offered.tables, 0}); });
  expectRefused("out of order", [&] { peer.send(Segment{attempt, kTokens, offered.tables}); });

  auto const staged = fetch();
  serveStaged();
  peer.send(Grant{attempt, {0, 0}});
  peer.send(Segment{attempt, kTokens, offered.tables});
  EXPECT_TRUE(failsWith(staged, ErrorCode::Protocol, "which is staged"));
}

TEST_F(MockSender, MustKeepToTheModelAndThePayloadLimit) {
  expectRefused("for 1 layers", [&] { peer.send(Grant{attempt, {kTokens}, offered.tables}); });
  expectRefused("no layer 2", [&] {
    peer.send(Grant{attempt, {0, 0}, offered.tables});
    peer.send(Ready{attempt, {0, 3}, kTokens});
  });
  expectRefused("payload has 1048577 bytes", [&] {
    peer.send(grant());
    peer.expect<Check>();
    peer.send(Confirm{attempt, std::string(kMaxPayloadBytes + 1, 'x')});
  });
}

TEST_F(MockSender, MustKeepToTheOrder) {
  expectRefused("out of order", [&] { peer.send(Confirm{attempt}); });
  expectRefused("out of order", [&] {
    peer.send(grant());
    peer.send(grant());
  });
  expectRefused("chunk 9, unasked", [&] {
    peer.send(grant());
    peer.send(ChecksumReply{attempt, 9, 0});
  });
  expectRefused("only a receiver may", [&] { peer.send(Check{attempt}); });
  expectRefused("nested more than", [&] { peer.sendFrame(std::vector<std::uint8_t>(100'000, 0x91)); });
}

TEST_F(MockSender, CannotConfirmFewerTokensThanTheTicketHas) {
  expectRefused("confirmation came unasked", [&] {
    peer.send(Grant{attempt, {kTokens, kTokens - 1}, offered.tables});
    peer.send(Confirm{attempt});
  });
}

TEST_F(MockSender, WithAShortChunkFails) {
  auto const transfer = fetch();
  serveStaged();
  sendChunks([](auto& chunks) { chunks[1].pop_back(); });
  EXPECT_TRUE(failsWith(transfer, ErrorCode::Corrupt, "4096 bytes was announced, and 4095 arrived"));
  EXPECT_FALSE(peer.expect<Finish>().succeeded);
}

TEST_F(MockSender, WithAChunkLongerThanTheSlotFails) {
  auto const transfer = fetch();
  serveStaged();
  sendChunks([](auto& chunks) { chunks[1].resize(2 * MockPeer::kChunkBytes); });
  EXPECT_TRUE(failsWith(transfer, ErrorCode::Protocol, "8192"));
}

TEST_F(MockSender, ThatDeclinesAChunkCannotConfirm) {
  auto const transfer = fetch();
  serveStaged();
  sendChunks([](auto& chunks) { chunks[1].clear(); });
  ASSERT_TRUE(eventually([&] { return generation.status().staging.usedBytes == 0; }));
  peer.send(Confirm{attempt});
  EXPECT_TRUE(failsWith(transfer, ErrorCode::Protocol, "confirmation came unasked"));
}

TEST_F(MockSender, ThatRefusesAfterTheReadFailsTheFetch) {
  auto const transfer = fetch();
  serveDirect();
  peer.send(grant());
  peer.expect<Check>();
  peer.send(Refuse{attempt, "lease_expired", "too late"});
  EXPECT_TRUE(failsWith(transfer, ErrorCode::LeaseExpired, "too late"));
}

TEST_F(MockSender, ThatNeverAnswersRunsIntoTheLimitOnTransfers) {
  auto const fetchOne = [&] {
    generation.fetch({newTransferId(), kTokens, {peer.identity.descriptor}},
                     received.emplace_back(destination.allocate(kTokens)));
  };
  for (std::size_t transfers = 1; transfers < kMaxTransfers; ++transfers) fetchOne();
  EXPECT_TRUE(throws(ErrorCode::Busy, {"limit of 8 transfers"}, fetchOne));
}

class CheckedSender : public MockSender {
 protected:
  CheckedSender() : MockSender(true) {}

  void expectCaught(std::function<void(std::vector<std::vector<std::byte>>&)> const& damage) {
    auto const transfer = fetch();
    serveStaged();
    sendChunks(damage);
    EXPECT_TRUE(failsWith(transfer, ErrorCode::Corrupt, "checksum"));
    EXPECT_FALSE(peer.expect<Finish>().succeeded);

    // The connection is still good, and the same chunks pass when they are whole.
    auto const retry = fetch();
    attempt = peer.expect<Fetch>().attempt;
    sendChunks([](auto&) {});
    confirmAndExpectSuccess(retry);
  }

  /// Up to the receiver's question whether the offer has lasted.
  Transfer fetchOtherBytesDirectly() {
    auto transfer = fetch();
    serveDirect();
    auto swapped = grant();
    std::swap(swapped.tables[0].ids[0], swapped.tables[0].ids[1]);
    peer.send(swapped);
    answerAudit();
    peer.expect<Check>();
    return transfer;
  }
};

TEST_F(CheckedSender, AFlippedBitIsCaught) {
  expectCaught([](auto& chunks) { chunks[1][1234] ^= std::byte{0x10}; });
}

TEST_F(CheckedSender, ARepeatedChunkIsCaught) {
  expectCaught([](auto& chunks) { chunks[1] = chunks[0]; });
}

TEST_F(CheckedSender, SwappedBlocksInAChunkAreCaught) {
  expectCaught([](auto& chunks) { std::swap_ranges(&chunks[0][0], &chunks[0][1_KiB], &chunks[0][1_KiB]); });
}

TEST_F(CheckedSender, ADirectReadOfAnOfferThatHadEndedIsNotCorrupt) {
  auto const transfer = fetchOtherBytesDirectly();
  peer.send(Refuse{attempt, "lease_expired", "too late"});
  EXPECT_TRUE(failsWith(transfer, ErrorCode::LeaseExpired, "too late"));
}

TEST_F(CheckedSender, SwappedBlocksOnTheDirectPathAreCaught) {
  auto const transfer = fetchOtherBytesDirectly();
  peer.send(Confirm{attempt, "token"});
  EXPECT_TRUE(failsWith(transfer, ErrorCode::Corrupt, "checksum"));
  EXPECT_FALSE(peer.expect<Finish>().succeeded);

  auto const retry = fetch();
  attempt = peer.expect<Fetch>().attempt;
  peer.send(grant());
  answerAudit();
  confirmAndExpectSuccess(retry);
}

}  // namespace
}  // namespace kvferry::test
