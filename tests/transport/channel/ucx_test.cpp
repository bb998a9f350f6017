#include <fmt/core.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>

#include "kvferry/detail/host_network.hpp"
#include "kvferry/detail/ucx_settings.hpp"
#include "support/expect.hpp"
#include "support/gpu.hpp"
#include "transport/channel/rig.hpp"
#include "ucx/context.hpp"

namespace kvferry::test {
namespace {

struct Listener {
  std::string address;  ///< In the hexadecimal of /proc/net/tcp.
  unsigned port = 0;
};

std::vector<Listener> listenersOf(Peer const& peer) {
  std::set<std::string> open;
  std::error_code closedMeanwhile;
  for (auto const& entry : std::filesystem::directory_iterator(fmt::format("/proc/{}/fd", peer.pid()))) {
    open.insert(std::filesystem::read_symlink(entry, closedMeanwhile));
  }
  std::vector<Listener> listeners;
  for (char const* table : {"/proc/net/tcp", "/proc/net/tcp6"}) {
    std::ifstream lines(table);
    for (std::string line; std::getline(lines, line);) {
      std::istringstream words(line);
      std::vector<std::string> const row{std::istream_iterator<std::string>(words), {}};
      if (row.at(3) != "0A" || !open.contains("socket:[" + row.at(9) + "]")) continue;
      auto const colon = row[1].find(':');
      listeners.push_back(
          {row[1].substr(0, colon), static_cast<unsigned>(std::stoul(row[1].substr(colon + 1), {}, 16))});
    }
  }
  return listeners;
}

bool isLoopback(Listener const& listener) {
  return listener.address == "0100007F" || listener.address == "00000000000000000000000001000000";
}

bool hasIpv6Loopback() {
  std::ifstream table("/proc/net/if_inet6");
  return std::string(std::istreambuf_iterator<char>(table), {}).find(std::string(31, '0') + "1") != std::string::npos;
}

std::optional<std::string> setting(detail::UcxOptions const& options, std::string const& name) {
  for (auto const& [key, value] : detail::ucxSettings(Memory::host(), options)) {
    if (key == name) return value;
  }
  return std::nullopt;
}

TEST(Ucx, TwoTransportsShareOneProcess) {
  for (auto const& [words, link] : {std::pair{std::vector<std::string>{}, Link::SharedMemory}, {{"tcp"}, Link::Tcp}}) {
    Rig rig;
    Peer& a = rig.start({.words = words, .inThisProcess = true});
    Peer& b = rig.start({.words = words, .inThisProcess = true});
    for (auto const& ends : {rig.connect(a, b), rig.connect(b, a)}) {
      EXPECT_EQ(ends.receiver.ready->link, link);
      EXPECT_TRUE(rig.transfers(ends, 0, 1_MiB));
    }
  }
}

TEST(Ucx, AStalledTcpChannelThatClosesLeavesNoSocketOnAWorkerThatGoesOn) {
  Rig rig;
  Peer& a = rig.start({{"tcp"}});
  Peer& stalled = rig.start({{"tcp"}});
  Ends const other = rig.connect(a, rig.start({{"tcp"}}));
  auto const descriptors = countOf(a, "fd");
  Ends const ends = rig.connect(a, stalled);
  ASSERT_GT(countOf(a, "fd"), descriptors);
  stalled.stop();
  ends.sender.tamper = dropSignal;
  ends.sender.send(0, 24_MiB);
  rig.settle(a);
  ends.sender.close();
  EXPECT_TRUE(rig.await(ends.sender, 0).error);
  EXPECT_TRUE(eventually([&] { return countOf(a, "fd") == descriptors; }));
  EXPECT_TRUE(rig.transfers(other, 0, 1_MiB));
  stalled.kill();
}

TEST(Ucx, GpuCachesUseHostSlotsWhereTheLinkGainsNothing) {
  KVFERRY_NEEDS_GPU();
  Rig rig;
  Peer& gpu = rig.start({{"gpu"}});
  Peer& tcp = rig.start({{"gpu", "tcp"}});
  Peer& host = rig.start({});
  for (auto const& [ends, link] :
       {std::pair{rig.connect(gpu, tcp), Link::Tcp}, {rig.connect(host, gpu), Link::SharedMemory}}) {
    EXPECT_EQ(ends.receiver.ready->link, link);
    EXPECT_FALSE(ends.sender.ready->gpuSlots || ends.receiver.ready->gpuSlots);
    EXPECT_TRUE(rig.transfers(ends, 0, 4_MiB));
  }
}

TEST(Ucx, TwoGpusUseCudaIpcOnlyIfTheReceiverCanMapTheSenders) {
  KVFERRY_NEEDS_GPU();
  if (!detail::describeUcx().cuda) GTEST_SKIP() << "UCX has no CUDA support";
  Rig rig;
  Peer& a = rig.start({{"gpu"}});
  Peer& b = rig.start({{"gpu"}});
  for (bool const mappable : {true, false}) {
    Ends const ends = rig.open(a, b);
    ends.sender.tamper = mappable ? replacing(R"("gpu_uuid":"[^"]*")", R"("gpu_uuid":"GPU-other")")
                                  : replacing(R"("gpu_sample":"[^"]*","gpu_uuid":"[^"]*")",
                                              R"("gpu_sample":"x","gpu_uuid":"GPU-other")");
    rig.until([&] { return ends.sender.ready && ends.receiver.ready; });
    for (auto const& ready : {*ends.sender.ready, *ends.receiver.ready}) {
      EXPECT_EQ(ready.link, mappable ? Link::CudaIpc : Link::SharedMemory) << ready.reason;
      EXPECT_EQ(ready.gpuSlots, mappable);
      EXPECT_EQ(ready.reason.starts_with("CUDA IPC does not work between the two GPUs"), !mappable) << ready.reason;
    }
    EXPECT_TRUE(rig.transfers(ends, 0, 4_MiB));
  }
}

TEST(Ucx, EndsWithRdmaDevicesAndNoRouteMeetAsOverPlainTcp) {
  Rig rig;
  Peer& a = rig.start({{"rendezvous"}, {"UCX_TLS=tcp"}});
  Peer& b = rig.start({{"rendezvous"}, {"UCX_TLS=tcp"}});
  Ends const ends = rig.open(a, b);
  bool dialled = false;
  ends.sender.tamper = [&](std::string bytes) {
    dialled |= bytes.find(R"("type":"dialled")") != std::string::npos;
    return bytes;
  };
  rig.until([&] { return ends.sender.ready && ends.receiver.ready; });
  EXPECT_TRUE(dialled);
  EXPECT_TRUE(ends.receiver.ready->reason.ends_with("UCX found no RDMA route between the two"));
}

TEST(Ucx, ALinkThatIsNotRecognisedWorksAndIsReportedAsUnknown) {
  for (auto const& words : {std::vector<std::string>{"garbled-endpoints"}, {"garbled-endpoints", "tcp"}}) {
    Rig rig;
    Peer& a = rig.start({words});
    Ends const ends = rig.connect(a, rig.start({words}));
    for (auto const& ready : {ends.sender.ready, ends.receiver.ready}) {
      EXPECT_EQ(ready->link, Link::None);
      EXPECT_TRUE(ready->reason.starts_with("the link is unknown")) << ready->reason;
    }
    EXPECT_TRUE(rig.transfers(ends, 0, 1_MiB));
  }
}

TEST(Ucx, DevicesThatAreNotRecognisedAreNamedInTheReason) {
  Rig rig;
  Peer& a = rig.start({});
  Ends const ends = rig.connect(a, rig.start({{"garbled-devices"}}));
  EXPECT_TRUE(ends.receiver.ready->reason.starts_with("UCX's devices are unknown at the receiving end"));
  EXPECT_TRUE(rig.transfers(ends, 0, 1_MiB));
}

TEST(Ucx, FindsOutByATrialWhetherRdmaCanUseAKindOfMemory) {
  detail::transport::ucx::UcpContext any({});
  EXPECT_EQ(any.hasRdma(), std::ranges::any_of(any.devices(), detail::transport::ucx::isRdma));
  EXPECT_EQ(any.canRegisterForRdma(Memory::host()), any.hasRdma());
}

/// With no transport that can read, UCX has the sender write.
NodeOptions const kWrites{{"rendezvous"}, {"UCX_TLS=posix,tcp"}};

/// A channel whose receives, one on each lane, wait for a stopped sender to write.
Ends awaitStoppedWriter(Rig& rig, Peer& sender, Peer& receiver) {
  Ends const ends = rig.connect(sender, receiver);
  for (unsigned tag = 0; tag < kLanes; ++tag) ends.sender.send(tag, 1_MiB);
  rig.settle(sender);
  sender.stop();
  for (unsigned tag = 0; tag < kLanes; ++tag) ends.receiver.receive(tag, 1_MiB);
  rig.settle(receiver);
  return ends;
}

TEST(Ucx, ASlotThatADeadSenderWasToWriteComesBackSoon) {
  Rig rig;
  Peer& sender = rig.start(kWrites);
  Ends const ends = awaitStoppedWriter(rig, sender, rig.start(kWrites));
  ends.receiver.close();
  rig.settle(*ends.receiver.peer);
  EXPECT_TRUE(ends.receiver.done.empty());
  sender.kill();
  auto const killed = Clock::now();
  for (unsigned tag = 0; tag < kLanes; ++tag) EXPECT_TRUE(rig.await(ends.receiver, tag).error);
  EXPECT_LT(Clock::now() - killed, std::chrono::seconds(10));
}

TEST(Ucx, WaitsOnceForAllStalledPeersWhenItIsDestroyed) {
  Rig rig;
  Peer& receiver = rig.start(kWrites);
  for (int peer = 0; peer < 4; ++peer) awaitStoppedWriter(rig, rig.start(kWrites), receiver);
  auto const start = Clock::now();
  receiver.hangUp();
  siginfo_t ending{};
  ASSERT_EQ(waitid(P_PID, receiver.pid(), &ending, WEXITED | WNOWAIT), 0);
  EXPECT_GE(Clock::now() - start, std::chrono::seconds(1));
  EXPECT_LT(Clock::now() - start, std::chrono::seconds(6));
}

TEST(Ucx, OneTcpOnlyEndMakesTheLinkTcpAndSaysWhich) {
  Rig rig;
  Peer& tcp = rig.start({{"tcp"}});
  Peer& any = rig.start({});
  for (auto const& [ends, who] : {std::pair{rig.connect(tcp, any), "sending"}, {rig.connect(any, tcp), "receiving"}}) {
    EXPECT_EQ(ends.receiver.ready->link, Link::Tcp);
    EXPECT_EQ(ends.receiver.ready->reason, fmt::format("TCP was asked for at the {} end", who));
    EXPECT_TRUE(rig.transfers(ends, 0, 1_MiB));
  }
}

TEST(Ucx, APeerThatIsNotVisibleOnThisHostUsesTheNetwork) {
  Rig rig;
  Peer& a = rig.start({});
  Peer& b = rig.start({});
  Ends const ends = rig.open(a, b);
  ends.sender.tamper = replacing(R"("marker":"[0-9]+")", R"("marker":"1")");
  rig.until([&] { return ends.sender.ready && ends.receiver.ready; });
  EXPECT_NE(ends.receiver.ready->link, Link::SharedMemory);
  EXPECT_TRUE(rig.transfers(ends, 0, 1_MiB));
}

TEST(Ucx, TheUsersVariablesWinAndUnequalSegmentsWork) {
  Rig rig;
  Peer& small = rig.start({{}, {"UCX_TCP_RX_SEG_SIZE=16kb", "UCX_MM_SEG_SIZE=8256", "UCX_WARN_UNUSED_ENV_VARS=n"}});
  Peer& large = rig.start({{}, {"UCX_TCP_TX_SEG_SIZE=1m"}});
  Peer& tcp = rig.start({{}, {"UCX_TLS=tcp"}});
  for (auto const& [from, to] : {std::pair{&small, &large}, {&large, &small}, {&tcp, &small}, {&large, &tcp}}) {
    Ends const ends = rig.connect(*from, *to);
    EXPECT_EQ(ends.sender.ready->link, from == &tcp || to == &tcp ? Link::Tcp : Link::SharedMemory);
    EXPECT_TRUE(rig.transfers(ends, 0, 3_MiB + 5));
  }
}

TEST(Ucx, ListensOnlyOnLoopbackAndInsideItsPorts) {
  for (std::string const host : {"127.0.0.1", "::1"}) {
    if (host == "::1" && !hasIpv6Loopback()) continue;
    Rig rig;
    Peer& a = rig.start({{"listen=" + host, "ports=23400-23499"}});
    EXPECT_TRUE(rig.transfers(rig.connect(rig.start({}), a), 0, 1000));
    EXPECT_TRUE(rig.transfers(rig.connect(rig.start({{"tcp"}}), a), 0, 1000));
    auto const listeners = listenersOf(a);
    EXPECT_EQ(listeners.size(), 2 * kLanes);
    for (auto const& listener : listeners) {
      EXPECT_TRUE(isLoopback(listener)) << listener.address;
      EXPECT_TRUE(listener.port >= 23400 && listener.port <= 23499) << listener.port;
    }
  }
}

TEST(Ucx, RefusesBadOptionsByName) {
  auto const refuses = [](detail::UcxOptions const& options, ErrorCode code, std::string_view phrase,
                          unsigned lanes = 1) {
    return throws(code, {phrase},
                  [&] { detail::makeUcxTransport({.lanes = lanes, .wake = [](unsigned) {}}, options); });
  };
  EXPECT_TRUE(refuses({}, ErrorCode::InvalidArgument, "lane", 0));
  EXPECT_TRUE(refuses({.listenHost = "localhost"}, ErrorCode::InvalidArgument, "localhost"));
  EXPECT_TRUE(refuses({.listenHost = "203.0.113.77"}, ErrorCode::InvalidArgument, "203.0.113.77"));
  EXPECT_TRUE(refuses({.dataInterface = "lo,absent0"}, ErrorCode::InvalidArgument, "absent0"));
  for (char const* ports : {"80", "9-8", "0-5", "1-65536", "1-2x", "-1-2"}) {
    EXPECT_TRUE(refuses({.dataPorts = ports}, ErrorCode::InvalidArgument, ports));
  }
  EXPECT_TRUE(refuses({.dataPorts = "23500-23502"}, ErrorCode::System, "4 free", 2));
}

TEST(Ucx, DerivesItsDevicesFromTheListenAddress) {
  EXPECT_TRUE(setting({.listenHost = "127.0.0.2"}, "NET_DEVICES").value().starts_with("lo"));
  EXPECT_EQ(setting({.listenHost = "0.0.0.0"}, "NET_DEVICES"), std::nullopt);
  EXPECT_EQ(setting({.listenHost = "::"}, "NET_DEVICES"), std::nullopt);
  EXPECT_TRUE(setting({.listenHost = "0.0.0.0", .dataInterface = "lo"}, "NET_DEVICES").value().starts_with("lo"));
  EXPECT_EQ(setting({}, "TCP_PUT_ENABLE"), "n");
}

TEST(Ucx, ADamagedAddressOrAnotherMajorVersionIsRefused) {
  Rig rig;
  Peer& a = rig.start({{"tcp"}});
  Peer& b = rig.start({{"tcp"}});
  auto const failureWith = [&](char const* expression, char const* replacement) {
    Ends const ends = rig.open(a, b);
    ends.receiver.tamper = replacing(expression, replacement);
    return rig.awaitFailure(ends.sender);
  };
  EXPECT_TRUE(isError(failureWith(R"("address1":"..)", R"("address1":"ff)"), ErrorCode::Protocol, {"checksum"}));
  EXPECT_TRUE(isError(failureWith(R"("address0":"..)", R"("address0":"zz)"), ErrorCode::Protocol, {"address0"}));
  EXPECT_TRUE(isError(failureWith(R"("ucx":"[^"]*")", R"("ucx":"2.0.0")"), ErrorCode::Mismatch,
                      {"2.0.0", detail::describeUcx().version}));
  EXPECT_TRUE(isError(failureWith(R"("tcp_segment":"[0-9]+")", R"("tcp_segment":"100")"), ErrorCode::Mismatch,
                      {"UCX_TCP_RX_SEG_SIZE", "100"}));
  EXPECT_TRUE(rig.transfers(rig.connect(a, b), 0, 1000));
}

TEST(Ucx, APeerThatDiesBeforeItIsDialledIsUnreachable) {
  for (auto const& words : {std::vector<std::string>{}, {"tcp"}}) {
    Rig rig;
    Peer& a = rig.start({words});
    Peer& b = rig.start({words});
    Ends const ends = rig.open(a, b);
    ends.receiver.tamper = [&](std::string bytes) {
      b.kill();
      return bytes;
    };
    EXPECT_TRUE(isError(rig.awaitFailure(ends.sender), ErrorCode::Unreachable));
    EXPECT_FALSE(ends.sender.ready);
  }
}

TEST(Ucx, LeavesSighupToTheProgram) {
  Rig rig;
  std::ifstream status(fmt::format("/proc/{}/status", rig.start({}).pid()));
  std::string word;
  while (status >> word && word != "SigCgt:") {
  }
  std::uint64_t caught = 0;
  ASSERT_TRUE(status >> std::hex >> caught);
  EXPECT_EQ(caught & (1U << (SIGHUP - 1)), 0U);
}

TEST(Ucx, DescribesItself) {
  auto const ucx = detail::describeUcx();
  EXPECT_TRUE(ucx.version.starts_with("1."));
  EXPECT_EQ(std::ranges::count(ucx.devices, "tcp/lo"), 1);
}

TEST(Ucx, APeerOfAnotherReleaseThatDiesBeforeItIsDialledIsNoMismatch) {
  // The second is a user's setting, with which UCX learns of the refusal while it creates the endpoint.
  for (char const* variable : {"UCX_TCP_CONN_NB=y", "UCX_TCP_CONN_NB=n"}) {
    for (auto const& words : {std::vector<std::string>{}, {"tcp"}}) {
      Rig rig;
      Peer& survivor = rig.start({words, {variable}});
      Peer& victim = rig.start({words});
      Ends const ends = rig.open(survivor, victim);
      std::optional<std::string> welcome;
      ends.receiver.tamper = [&](std::string bytes) {
        if (!welcome) welcome = replacing(R"("ucx":"[^"]*")", R"("ucx":"1.99.0")")(std::move(bytes));
        return std::nullopt;
      };
      rig.until([&] { return welcome.has_value(); });
      victim.kill();
      ends.sender.signal(welcome.value());
      Error const& error = rig.awaitFailure(ends.sender);
      EXPECT_EQ(error.remedy(), Remedy::Retry) << variable << ": " << error.what();
    }
  }
}

TEST(Ucx, WorksWithAnotherRelease) {
  char const* const folder = std::getenv("KVFERRY_TEST_OTHER_UCX");
  if (folder == nullptr) GTEST_SKIP() << "KVFERRY_TEST_OTHER_UCX does not name another UCX's lib folder";
  for (auto const& words : {std::vector<std::string>{}, {"tcp"}, {"tcp", "rendezvous"}}) {
    Rig rig;
    Peer& ours = rig.start({words});
    Peer& theirs = rig.start({words, {fmt::format("LD_LIBRARY_PATH={}", folder)}});
    for (auto const& ends : {rig.open(ours, theirs), rig.open(theirs, ours)}) {
      rig.until([&] { return ends.receiver.ready || ends.receiver.failure; });
      if (ends.receiver.failure) {
        EXPECT_TRUE(isError(*ends.receiver.failure, ErrorCode::Mismatch, {detail::describeUcx().version}));
        std::cout << "refused: " << ends.receiver.failure->what() << '\n';
        continue;
      }
      EXPECT_TRUE(rig.transfers(ends, 0, 3_MiB + 1));
      EXPECT_TRUE(rig.transfers(ends, 1, 0));
      EXPECT_TRUE(rig.transfers(ends, 2, 10));
    }
  }
}

}  // namespace
}  // namespace kvferry::test
