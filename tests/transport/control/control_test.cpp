#include <dlfcn.h>
#include <netdb.h>
#include <sys/resource.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "kvferry/detail/socket.hpp"
#include "support/raw_socket.hpp"
#include "support/reserved_port.hpp"
#include "transport/control/node.hpp"

using namespace std::chrono_literals;
using namespace std::string_literals;

namespace {
std::atomic<bool> slowNameMayResolve = false;
std::atomic<int> acceptsToRefuse = 0;
}  // namespace

/// Stands in for a full descriptor table, with which the sanitizers themselves stop working.
extern "C" int accept4(int socket, sockaddr* address, socklen_t* size, int flags) {
  static auto* const real = reinterpret_cast<decltype(&accept4)>(::dlsym(RTLD_NEXT, "accept4"));
  if (acceptsToRefuse == 0) return real(socket, address, size, flags);
  --acceptsToRefuse;
  errno = EMFILE;
  return -1;
}

/// Stands in for DNS, so that no test asks a real server.
extern "C" int getaddrinfo(char const* name, char const* service, addrinfo const* hints, addrinfo** result) {
  static auto* const real = reinterpret_cast<decltype(&getaddrinfo)>(::dlsym(RTLD_NEXT, "getaddrinfo"));
  std::string_view const host = name != nullptr ? name : "";
  if (!host.ends_with(".test") || (hints->ai_flags & AI_NUMERICHOST) != 0) return real(name, service, hints, result);
  if (host == "slow.test") slowNameMayResolve.wait(false);
  // With no name, the answer is both loopback addresses.
  return host == "node.test" ? real(nullptr, service, hints, result) : EAI_NONAME;
}

namespace kvferry::test {
namespace {

using detail::Address;
using Secrets = std::vector<std::string>;

std::string const kOld = "the old secret, long enough";
std::string const kNew = "the new secret, long enough";
std::string const kOther = "another secret, long enough";
std::string const kPlainPreface = "\x89KVFERRY\x01\x00\x00\x00"s;
std::string const kTlsPreface = "\x89KVFERRY\x01\x01\x00\x00"s;

std::string patterned(std::size_t size) {
  std::string text(size, '\0');
  for (std::size_t i = 0; i < size; i += 61) text[i] = static_cast<char>(i / 61 + size);
  return text;
}

class Channel : public testing::TestWithParam<bool> {
 protected:
  static ControlPlane::Options with(ControlPlane::Options options = {}) {
    if (GetParam()) options.secrets = {kNew};
    return options;
  }
};
INSTANTIATE_TEST_SUITE_P(, Channel, testing::Bool(), [](auto const& tls) { return tls.param ? "Tls" : "Plain"; });

TEST_P(Channel, CarriesFramesOfEverySizeInOrderBothWays) {
  Node server(with());
  Node client(with({.spin = 50us}));
  server.echo = true;
  ASSERT_FALSE(client.connect(server));
  std::vector<std::string> frames;
  for (std::size_t size : {0UL, 1UL, 16_KiB, 9_MiB + 1, 0UL, 70_KiB}) frames.push_back(patterned(size));
  for (std::size_t size = 0; size < 2000; ++size) frames.push_back(patterned(size));
  for (auto const& frame : frames) client.plane->post([&] { client.plane->send(client.last, Node::bytesOf(frame)); });
  ASSERT_TRUE(client.hearsFrames(frames.size()));
  EXPECT_TRUE(client.heard().frames == frames);
}

TEST_P(Channel, FramesSentDuringTheDialFollowIt) {
  Node server(with());
  Node client(with());
  client.call([&] { client.plane->send(client.plane->dial(server.plane->address()), Node::bytesOf("early")); });
  ASSERT_TRUE(server.hearsFrames(1));
  EXPECT_EQ(server.heard().frames[0], "early");
}

TEST_P(Channel, CloseDeliversWhatWasSentAndSilencesTheHandler) {
  Node server(with());
  Node client(with());
  server.echo = true;
  ASSERT_FALSE(client.connect(server));
  auto const large = patterned(8_MiB);
  client.call([&] {
    client.plane->send(client.last, Node::bytesOf("small"));
    client.plane->send(client.last, Node::bytesOf(large));
    client.plane->close(client.last);
    client.plane->send(client.last, Node::bytesOf("too late"));
  });
  EXPECT_TRUE(isError(server.firstLoss(), ErrorCode::PeerLost));
  EXPECT_TRUE(server.heard().frames == (std::vector{"small"s, large}));
  EXPECT_TRUE(client.heard().frames.empty());
  EXPECT_TRUE(client.heard().closed.empty());
}

TEST_P(Channel, StopSendsTheLastFramesAndFreesThePortAtOnce) {
  Node client(with());
  ReservedPort const port;
  Node server(with({.listen = detail::Address::parse(port.address())}));
  ASSERT_FALSE(client.connect(server));
  ASSERT_TRUE(server.hears([](auto& h) { return !h.accepted.empty(); }));
  server.plane->post([&] { server.plane->send(server.heard().accepted[0], Node::bytesOf("goodbye")); });
  server.plane->stop();
  server.plane->post([] { ADD_FAILURE() << "ran after stop()"; });
  EXPECT_TRUE(isError(client.firstLoss(), ErrorCode::PeerLost, {server.plane->address().toString()}));
  EXPECT_EQ(client.heard().frames, std::vector{"goodbye"s});

  Node restarted(with({.listen = server.plane->address()}));
  EXPECT_FALSE(client.connect(restarted));
}

TEST_P(Channel, OneConnectionTooManyIsBusyUntilAnotherCloses) {
  Node server(with({.maxConnections = 1}));
  Node client(with());
  ASSERT_FALSE(client.connect(server));
  ASSERT_TRUE(server.hears([](auto& h) { return !h.accepted.empty(); }));
  auto const first = client.last;
  EXPECT_TRUE(isError(client.connect(server).value(), ErrorCode::Busy, {"limit on connections"}));
  client.call([&] { client.plane->close(first); });
  server.firstLoss();
  EXPECT_FALSE(client.connect(server));
}

TEST_P(Channel, StrayConnectionsAreDroppedUnheard) {
  Node server(with({.connectTimeout = 200ms}));
  auto const port = server.plane->address().port;
  RawSocket http(port, "GET / HTTP/1.1\r\n\r\n");
  RawSocket half(port, kPlainPreface.substr(0, 6));
  RawSocket silent(port);
  EXPECT_EQ(http.read(), "");
  EXPECT_EQ(half.read(), "");
  EXPECT_EQ(silent.read(), "");
  EXPECT_TRUE(server.heard().accepted.empty());
  EXPECT_TRUE(server.heard().closed.empty());
}

TEST_P(Channel, SilentConnectionsDoNotCrowdOutAPeer) {
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);

  Node server(with({.connectTimeout = 1h, .maxConnections = 1}));
  std::vector<RawSocket> silent;
  while (silent.size() < 600) silent.emplace_back(server.plane->address().port);
  Node client(with());
  EXPECT_FALSE(client.connect(server));
  EXPECT_EQ(silent.front().read(), "");
}

TEST(Secrets, RotationWorksInBothDirections) {
  std::vector<std::pair<Secrets, Secrets>> const pairs{
      {{kOld, kNew}, {kNew}}, {{kOld}, {kNew, kOld}}, {{kOld, kNew}, {kNew, kOld}}, {{kOld, kNew}, {kOther, kNew}}};
  for (auto const& [left, right] : pairs) {
    Node a({.secrets = left});
    Node b({.secrets = right});
    ASSERT_FALSE(a.connect(b));
    ASSERT_FALSE(b.connect(a));
    a.send("to b");
    b.send("to a");
    EXPECT_TRUE(a.hearsFrames(1) && b.hearsFrames(1));
    EXPECT_EQ(a.heard().accepted.size(), 1U);
  }
}

TEST(Secrets, AMissingOrDifferentOneIsNamedAndNothingIsHeard) {
  Node guarded({.secrets = {kOld, kNew}});
  Node other({.secrets = {kOther}});
  Node open;
  EXPECT_TRUE(isError(other.connect(guarded).value(), ErrorCode::Unauthenticated, {"no secret in common"}));
  EXPECT_TRUE(isError(guarded.connect(other).value(), ErrorCode::Unauthenticated, {"no secret in common"}));
  EXPECT_TRUE(isError(open.connect(guarded).value(), ErrorCode::Unauthenticated, {"this node has none"}));
  EXPECT_TRUE(isError(guarded.connect(open).value(), ErrorCode::Unauthenticated, {"the peer has none"}));
  for (auto const& preface : {kPlainPreface, kTlsPreface}) {
    RawSocket(guarded.plane->address().port, preface + "\x05\x00\x00\x00plain"s).read();
  }
  for (auto* node : {&guarded, &other, &open}) {
    EXPECT_TRUE(node->heard().accepted.empty());
    EXPECT_TRUE(node->heard().frames.empty());
  }
}

TEST(Secrets, AreNeededBeyondLoopbackAndMustBeLong) {
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"beyond loopback", "secret"}, [] { Node({.listen = {"0.0.0.0"}}); }));
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"16 bytes"}, [] { Node({.secrets = {"fifteen bytes.."}}); }));
}

TEST(Secrets, ComeFromAFileOrTheEnvironment) {
  auto const path = testing::TempDir() + "kvferry-secret-" + detail::randomId();
  EXPECT_TRUE(throws(ErrorCode::System, {path}, [&] { detail::readSecretFile(path); }));
  std::ofstream(path) << "\r\n \n";
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"no secret"}, [&] { detail::readSecretFile(path); }));
  std::ofstream(path) << "\xEF\xBB\xBF" << kOld << " \r\n\r\n" << kNew;
  ::setenv("KVFERRY_SECRET_FILE", path.c_str(), 1);
  ::setenv("KVFERRY_SECRET", "", 1);
  EXPECT_EQ(detail::secretsFromEnvironment(), (Secrets{kOld, kNew}));
  ::setenv("KVFERRY_SECRET", (kOther + "\n").c_str(), 1);
  EXPECT_EQ(detail::secretsFromEnvironment(), Secrets{kOther});
  ::setenv("KVFERRY_SECRET", "short", 1);
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"KVFERRY_SECRET", "16"}, detail::secretsFromEnvironment));
  ::unsetenv("KVFERRY_SECRET");
  ::unsetenv("KVFERRY_SECRET_FILE");
  EXPECT_TRUE(detail::secretsFromEnvironment().empty());
  std::filesystem::remove(path);
}

TEST(Wire, IsAsDescribedAndRefusesAnOversizedFrame) {
  Node server;
  server.echo = true;
  RawSocket peer(server.plane->address().port, kPlainPreface + "\x02\x00\x00\x00hi"s);
  EXPECT_EQ(peer.read("hi"), kPlainPreface + "\x02\x00\x00\x00hi"s);
  peer.write("\x01\x00\x00\x04"s);
  EXPECT_TRUE(isError(server.firstLoss(), ErrorCode::Protocol, {"67108865"}));
  EXPECT_EQ(RawSocket(server.plane->address().port, "\x89KVFERRY\x02\x00\x00\x00"s).read(),
            "\x89KVFERRY\x01\x00\x03\x00"s);
}

TEST(Wire, APeerThatNeverReadsIsLost) {
  Node server;
  RawSocket peer(server.plane->address().port, kPlainPreface);
  ASSERT_TRUE(server.hears([](auto& h) { return !h.accepted.empty(); }));
  server.last = server.heard().accepted[0];
  std::string const frame(ControlPlane::kMaxFrameBytes, 'x');
  for (int i = 0; i < 5; ++i) server.send(frame);
  EXPECT_TRUE(isError(server.firstLoss(), ErrorCode::PeerLost, {"unread"}));
}

TEST(Dial, NamesWhyItFailed) {
  Node client({.connectTimeout = 200ms});
  std::optional<detail::Listener> mute(std::in_place, Address{"127.0.0.1"}, false);
  auto const address = mute->address();
  EXPECT_TRUE(isError(client.connect(address).value(), ErrorCode::Unreachable, {address.toString()}));
  EXPECT_TRUE(throws(ErrorCode::System, {address.toString(), "in use"}, [&] { Node({.listen = address}); }));
  mute.reset();
  Node patient;
  EXPECT_TRUE(isError(patient.connect(address).value(), ErrorCode::Unreachable, {"refused"}));
  EXPECT_TRUE(isError(patient.connect({"missing.test", 1}).value(), ErrorCode::Unreachable, {"cannot resolve"}));
}

TEST(Dial, ASlowNameHoldsUpNeitherOtherDialsNorStop) {
  Node server;
  {
    Node client({.connectTimeout = 1h});
    client.dial({"slow.test", 1});
    EXPECT_FALSE(client.connect({"node.test", server.plane->address().port}));
    Node hasty({.connectTimeout = 50ms});
    EXPECT_TRUE(isError(hasty.connect({"slow.test", 1}).value(), ErrorCode::Unreachable, {"did not resolve"}));
  }
  slowNameMayResolve = true;
  slowNameMayResolve.notify_all();
}

TEST(Loop, TheIdleCallIsRepeatedAfterItThrows) {
  std::atomic<int> calls = 0;
  Node node;
  node.survivesFaults = true;
  node.call([&] {
    node.idle = [&] {
      if (++calls < 4) throw std::runtime_error("thrown by the test");
      return TimePoint::max();
    };
  });
  EXPECT_TRUE(eventually([&] { return calls >= 4; }));
  EXPECT_EQ(node.heard().faults.size(), 3U);
}

TEST(Loop, ReportsEachExceptionAndGoesOnIfTheHandlerLetsIt) {
  Node server;
  server.survivesFaults = true;
  Node client;
  ASSERT_FALSE(client.connect(server));
  server.plane->post([] { throw std::runtime_error("thrown by the test"); });
  client.send("throw");
  client.send("after");
  EXPECT_TRUE(server.hearsFrames(2));
  EXPECT_TRUE(server.hears([](auto& h) { return h.faults.size() == 2; }));
  for (auto const& fault : server.heard().faults) EXPECT_THROW(std::rethrow_exception(fault), std::runtime_error);
}

TEST(Loop, AFaultStopsTheControlPlaneByDefault) {
  for (bool const inTask : {false, true}) {
    Node server;
    Node client;
    ASSERT_FALSE(client.connect(server));
    ASSERT_TRUE(server.hears([](auto& h) { return !h.accepted.empty(); }));
    if (inTask) {
      server.plane->post([] { throw std::bad_alloc(); });
    } else {
      client.send("throw");
    }
    EXPECT_TRUE(isError(client.firstLoss(), ErrorCode::PeerLost));
    EXPECT_EQ(server.heard().faults.size(), 1U);
  }
}

TEST(Loop, RunsOnIdleAtTheTimeItAskedFor) {
  std::atomic<bool> reached = false;
  Node node;
  node.call([&] {
    node.idle = [&, due = Clock::now() + 20ms] {
      reached = Clock::now() >= due;
      return reached ? TimePoint::max() : due;
    };
  });
  EXPECT_TRUE(eventually([&] { return reached.load(); }));
}

TEST(Loop, LosesNoWakeUp) {
  Node node({.spin = 2us});
  int count = 0;
  auto const postMany = [&] {
    for (int i = 0; i < 2000; ++i) node.call([&] { ++count; });
  };
  std::thread other(postMany);
  postMany();
  other.join();
  EXPECT_EQ(count, 4000);
}

TEST(Loop, AcceptsAgainAfterRunningOutOfDescriptors) {
  Node server;
  acceptsToRefuse = 3;
  EXPECT_EQ(RawSocket(server.plane->address().port, kPlainPreface).read(kPlainPreface), kPlainPreface);
  EXPECT_EQ(acceptsToRefuse, 0);
}

TEST(Address, IsParsedAndPrinted) {
  for (auto const* text : {"127.0.0.1:7400", "[::1]:1", "[fe80::1%eth0]:65535", "ctx-0.pods_a.local:0"}) {
    EXPECT_EQ(Address::parse(text).toString(), text);
  }
  EXPECT_EQ(Address::parse("::1").toString(), "[::1]:0");
  EXPECT_EQ(Address::parse("host").toString(), "host:0");
  for (auto const* text :
       {"", ":1", "a:", "a:65536", "a:-1", "a:1x", "a b:1", "[::1", "[::1]1", "[a]:1", "a:b:c", "http://a:1"}) {
    EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"not an address"}, [&] { Address::parse(text); })) << text;
  }
  for (auto const* host : {"localhost", "127.8.0.1", "::1", "::ffff:127.0.0.1"}) EXPECT_TRUE(detail::isLoopback(host));
  for (auto const* host : {"0.0.0.0", "::", "10.0.0.1", "127.example"}) EXPECT_FALSE(detail::isLoopback(host));
  EXPECT_TRUE(detail::isWildcard("0.0.0.0") && detail::isWildcard("::") && !detail::isWildcard("::1"));
}

}  // namespace
}  // namespace kvferry::test
