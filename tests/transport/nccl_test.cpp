#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/ucx_settings.hpp"
#include "support/expect.hpp"
#include "transport/rig.hpp"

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

TEST(NcclLibrary, SaysWhyItCannotBeUsed) {
  Transport::Options options{.wake = [](unsigned) {}};
  EXPECT_TRUE(throws(ErrorCode::Unsupported, {"NCCL", "GPU"}, [&] { Transport::nccl(options); }));
  options.gpu = Memory::cuda(detail::cuda::deviceCount());
  EXPECT_TRUE(throws(ErrorCode::Unsupported, {}, [&] { Transport::nccl(options); }));

  auto const nccl = detail::describeNccl();
  EXPECT_EQ(nccl.whyUnavailable.empty(), detail::cuda::deviceCount() > 0 && nccl.version.starts_with("2."));
}

}  // namespace
}  // namespace kvferry::test
