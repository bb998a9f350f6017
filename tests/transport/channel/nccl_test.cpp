#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/host_network.hpp"
#include "support/expect.hpp"
#include "transport/channel/rig.hpp"
#include "transport/channel/socket_nccl.hpp"

namespace kvferry::test {
namespace {

using detail::Transport;

class Nccl : public testing::Test {
 protected:
  Rig rig;
  Peer& a = rig.start({.words = {"socket-nccl"}, .inThisProcess = true});
  Peer& b = rig.start({.words = {"socket-nccl"}, .inThisProcess = true});
};

TEST_F(Nccl, RefusesUnequalVersionsNamingBoth) {
  Ends const ends = rig.open(a, b);
  ends.sender.tamper = replacing(R"(2\.0\.1)", "2.99.3");
  for (auto const* end : {&ends.sender, &ends.receiver}) {
    EXPECT_TRUE(isError(rig.awaitFailure(*end), ErrorCode::Mismatch, {"NCCL 2.0.1", "NCCL 2.99.3"}));
  }
}

TEST_F(Nccl, RefusesAUcxEndByName) {
  Ends const ends = rig.open(rig.start({{"tcp"}}), b);
  EXPECT_TRUE(isError(rig.awaitFailure(ends.sender), ErrorCode::Mismatch, {"nccl", "ucx"}));
}

TEST_F(Nccl, LaunchesNoSendUntilItsReceiveIsPosted) {
  Ends const ends = rig.connect(a, b);
  ends.sender.send(0, 10);
  EXPECT_TRUE(rig.transfers(ends, 2, 10));
  EXPECT_FALSE(ends.sender.done.contains(0));
  ends.receiver.receive(0, 10);
  EXPECT_TRUE(rig.delivered(ends, 0, 10));
}

TEST_F(Nccl, RefusesAnOrderThatWasNotAskedFor) {
  for (char const* signal :
       {R"({"type":"next","tag":"5","bytes":"1"})", R"({"type":"sent"})", R"({"type":"want","tag":"0"})"}) {
    Ends const ends = rig.connect(a, b);
    ends.receiver.signal(signal);
    EXPECT_TRUE(isError(rig.awaitFailure(ends.receiver), ErrorCode::Protocol)) << signal;
  }
}

TEST_F(Nccl, ReportsASystemErrorWhileThePeerLives) {
  Ends const ends = rig.open(rig.start({.words = {"broken-nccl"}, .inThisProcess = true}), b);
  EXPECT_TRUE(isError(rig.awaitFailure(ends.sender), ErrorCode::System, {"shared memory"}));
  EXPECT_TRUE(isError(rig.awaitFailure(ends.receiver), ErrorCode::PeerLost, {"shared memory"}));
}

TEST_F(Nccl, ReportsThePeersEndInPlaceOfTheSystemErrorThatItCaused) {
  Ends const ends = rig.open(rig.start({.words = {"broken-nccl"}, .inThisProcess = true}), b);
  std::vector<std::string> withheld;
  ends.receiver.tamper = [&](std::string bytes) {
    withheld.push_back(std::move(bytes));
    return std::nullopt;
  };
  rig.until([&] { return withheld.size() == 1; });
  ends.receiver.close();
  rig.until([&] { return withheld.size() == 2; });

  // NCCL meets the absent peer before the news of it arrives.
  unsigned const joins = brokenNcclJoins();
  ends.sender.signal(withheld[0]);
  rig.until([&] { return brokenNcclJoins() > joins; });
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  ends.sender.signal(withheld[1]);
  EXPECT_TRUE(isError(rig.awaitFailure(ends.sender), ErrorCode::PeerLost, {"closed"}));
}

TEST(NcclLibrary, SaysWhyItCannotBeUsed) {
  Transport::Options options{.wake = [](unsigned) {}};
  EXPECT_TRUE(throws(ErrorCode::Unsupported, {"NCCL", "GPU"}, [&] { detail::makeNcclTransport(options); }));
  options.gpu = Memory::cuda(detail::cuda::deviceCount());
  EXPECT_TRUE(throws(ErrorCode::Unsupported, {}, [&] { detail::makeNcclTransport(options); }));

  auto const nccl = detail::describeNccl();
  EXPECT_EQ(nccl.whyUnavailable.empty(), detail::cuda::deviceCount() > 0 && nccl.version.starts_with("2."));
}

}  // namespace
}  // namespace kvferry::test
