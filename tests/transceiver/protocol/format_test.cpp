#include <set>

#include "support/expect.hpp"
#include "transceiver/protocol/samples.hpp"

namespace kvferry::test {
namespace {

using namespace detail::wire;

testing::AssertionResult isRefused(std::vector<std::uint8_t> const& frame, std::string_view phrase) {
  return throws(ErrorCode::Protocol, {phrase}, [&] { decode(frame); });
}

/// A ping with one more field, whose value is to follow.
std::vector<std::uint8_t> pingWith(std::vector<std::uint8_t> const& value) {
  auto frame = fromHex("82a474797065a470696e67a178");
  frame.insert(frame.end(), value.begin(), value.end());
  return frame;
}

TEST(Format, EveryMessageHasItsFrozenBytes) {
  std::set<std::size_t> types;
  for (auto const& [message, hex] : samples()) {
    SCOPED_TRACE(hex);
    auto const bytes = fromHex(hex);
    EXPECT_EQ(encode(message), bytes);
    // No two messages have the same encoding, so this shows that decoding gave the sample's values.
    auto const decoded = decode(bytes);
    EXPECT_EQ(decoded.index(), message.index());
    EXPECT_EQ(encode(decoded), bytes);
    types.insert(message.index());
  }
  EXPECT_EQ(types.size(), std::variant_size_v<Message> - 1) << "every message but Unknown needs a sample";
}

TEST(Format, TicketsAndDescriptorsHaveTheirFrozenText) {
  EXPECT_EQ(sampleTicket().toString(), kTicketText);
  EXPECT_EQ(Ticket::parse(kTicketText), sampleTicket());
  EXPECT_EQ(sampleDescriptor().toString(), kDescriptorText);
  EXPECT_EQ(Descriptor::parse(kDescriptorText), sampleDescriptor());
}

TEST(Format, WhateverIsCutShortIsRefused) {
  for (auto const& sample : samples()) {
    for (auto bytes = fromHex(sample.hex); !bytes.empty();) {
      bytes.pop_back();
      ASSERT_TRUE(isRefused(bytes, "not MessagePack") || isRefused(bytes, "'ids' lies outside the message") ||
                  isRefused(bytes, "'tokens' lies outside the message"))
          << sample.hex;
    }
  }
  for (std::size_t size = 0; size < kTicketText.size(); ++size) {
    ASSERT_TRUE(
        throws(ErrorCode::InvalidArgument, {"is not a ticket"}, [&] { Ticket::parse(kTicketText.substr(0, size)); }));
  }
}

TEST(Format, KeysComeInAnyOrderAndNumbersInAnyUnsignedWidth) {
  EXPECT_EQ(std::get<Open>(decode(fromHex("82a474797065a46f70656ea56c616e6573cf0000000000000002"))).lanes, 2U);
}

TEST(Format, AFieldThatIsAmissIsNamed) {
  std::string const open = "82a474797065a46f70656ea56c616e6573";
  EXPECT_TRUE(isRefused(fromHex("81a474797065a46f70656e"), "open message: 'lanes' is missing"));
  for (char const* value : {"ff", "cf0000000100000000", "a131", "c0", "ca3f800000"}) {
    EXPECT_TRUE(isRefused(fromHex(open + value), "'lanes': expected an unsigned number in range")) << value;
  }
  EXPECT_TRUE(isRefused(fromHex("84a474797065a56175646974a7617474656d707401a374616700a5626f786573c40100"),
                        "'boxes' is not a whole number of items"));
  EXPECT_TRUE(isRefused(fromHex("90"), "'type' is missing"));
  EXPECT_TRUE(isRefused(fromHex("81a474797065c1"), "not MessagePack"));
}

TEST(Format, BulkFieldsLieInsideTheFrameAndAnUnknownTailIsIgnored) {
  auto frame = encode(Grant{7, {}, {{{1, 2, 3}}, {{4}}}});
  auto const tables = std::get<Grant>(decode(frame)).tables;
  EXPECT_EQ(tables.at(0).ids, (std::vector<BlockId>{1, 2, 3}));
  EXPECT_EQ(tables.at(1).ids, std::vector<BlockId>{4});

  // The first starts 200 bytes before the end, and the second runs past it.
  for (auto const* hex : {"84a7617474656d707407a5726561647992cd03e800a67461626c65739183a5666972737402a369647392ccc80ca6"
                          "746f6b656e73cd012ca474797065a56772616e7404000000ffffffff02010000",
                          "84a7617474656d707407a5726561647992cd03e800a67461626c65739183a5666972737402a3696473920c10a674"
                          "6f6b656e73cd012ca474797065a56772616e7404000000ffffffff02010000"}) {
    EXPECT_TRUE(isRefused(fromHex(hex), "'ids' lies outside the message"));
  }
  EXPECT_TRUE(std::holds_alternative<Ping>(decode(fromHex("81a474797065a470696e6700"))));
}

TEST(Format, NestingStopsAtItsLimit) {
  auto const nested = [](std::size_t depth) {
    std::vector<std::uint8_t> arrays(depth - 1, 0x91);
    arrays.push_back(0);
    return pingWith(arrays);
  };
  EXPECT_TRUE(std::holds_alternative<Ping>(decode(nested(16))));
  EXPECT_TRUE(isRefused(nested(17), "nested more than 16 deep"));
  EXPECT_TRUE(isRefused(nested(1'000'000), "nested more than 16 deep"));
}

TEST(Format, ValuesStopAtTheirLimit) {
  auto array = fromHex("dd00040000");
  array.resize(array.size() + 0x40000);
  EXPECT_TRUE(isRefused(pingWith(array), "more than 262144 values"));
  for (char const* claim : {"ddffffffff", "dfffffffff", "dbffffffff", "c6ffffffff"}) {
    EXPECT_TRUE(isRefused(pingWith(fromHex(claim)), "not MessagePack")) << claim;
  }
}

TEST(Format, APeersErrorIsNeverADeviceFaultHere) {
  EXPECT_TRUE(isError(remoteError("device_fault", "wedged"), ErrorCode::Closed, {"wedged"}));
  EXPECT_TRUE(isError(remoteError("from_the_future", "why\n"), ErrorCode::Protocol, {"from_the_future: why\\x0a"}));
}

}  // namespace
}  // namespace kvferry::test
