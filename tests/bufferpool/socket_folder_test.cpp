#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <set>

#include "bufferpool/peer.hpp"
#include "kvferry/detail/fail.hpp"
#include "sharing/descriptor_passing.hpp"
#include "sharing/manifest.hpp"
#include "support/expect.hpp"
#include "support/files.hpp"

namespace kvferry::test {
namespace {

using namespace detail;
using namespace detail::bufferpool;
using namespace std::chrono_literals;

class SharedFolder : public testing::Test {
 protected:
  std::unique_ptr<Import> importFromElsewhere(std::string const& reference, bool writable = false) const {
    return Import::open(fromElsewhere(reference), {.writable = writable, .socketDir = path});
  }

  std::unique_ptr<Export> exportInto(std::string const& socketDir) const {
    return Export::create({}, pool.extents, SamplePool::note(), socketDir);
  }

  static std::set<std::string> namesIn(std::string const& listed) {
    std::set<std::string> names;
    for (auto const& entry : std::filesystem::directory_iterator(listed)) names.insert(entry.path().filename());
    return names;
  }

  static std::string socketOf(std::string const& reference) {
    return "kvferry-" + Reference::parse(reference).token + ".sock";
  }

  ScratchFolder const folder;
  std::string const path = folder.path();
  SamplePool const pool{Memory::host()};
};

TEST_F(SharedFolder, ReachesAnExporterThatProcDoesNotShow) {
  Peer exporter({"export", "host"}, path);
  auto const reference = exporter.readLine();
  EXPECT_TRUE(throws(ErrorCode::Unsupported, {"--socket-dir"}, [&] { Import::open(fromElsewhere(reference), {}); }));
  auto const descriptors = namesIn("/proc/self/fd");
  auto const import = importFromElsewhere(reference, true);
  EXPECT_EQ(namesIn("/proc/self/fd"), descriptors);
  EXPECT_EQ(differenceFromSample(*import), "");
  EXPECT_EQ(differenceFromSample(*importFromElsewhere(reference)), "");
  EXPECT_EQ(differenceFromSample(*Import::open(reference, {})), "");
  import->extents()[0].data[0] = std::byte{42};
  EXPECT_EQ(exporter.firstByte(), 42);
}

TEST_F(SharedFolder, IsNotNeededByAnExporterThatProcShows) {
  Peer exporter({"export", "host"});
  auto const reference = exporter.readLine();
  EXPECT_EQ(differenceFromSample(*Import::open(reference, {.socketDir = path})), "");
  EXPECT_TRUE(throws(ErrorCode::Unsupported, {"does not listen in the socket folder", path, "PID namespace"},
                     [&] { importFromElsewhere(reference); }));
}

TEST_F(SharedFolder, MayHaveALongPathAndAnotherAtEachEnd) {
  auto const deep = path + "/" + std::string(200, 'a') + "/" + std::string(200, 'b');
  std::filesystem::create_directories(deep);
  std::filesystem::create_directory_symlink(deep, path + "/short");
  for (auto const& [there, here] : {std::pair{deep, path + "/short"}, {path + "/short", deep}}) {
    auto const exported = exportInto(there);
    EXPECT_EQ(Peer({"import", fromElsewhere(exported->reference())}, here).readLine(), "ok");
  }
  EXPECT_TRUE(namesIn(deep).empty());
}

TEST_F(SharedFolder, PassesMoreDescriptorsThanAMessageHolds) {
  std::vector<std::shared_ptr<Allocation>> allocations;
  std::vector<Extent> extents;
  for (unsigned i = 0; i < 300; ++i) {
    extents.push_back({allocations.emplace_back(Allocation::exportable({}, 8))->data(), 8});
    std::ranges::copy(pattern(8, i), extents.back().data);
  }
  auto const exported = Export::create({}, extents, "", path);
  auto const import = importFromElsewhere(exported->reference());
  ASSERT_EQ(import->extents().size(), extents.size());
  for (unsigned i = 0; i < extents.size(); ++i) EXPECT_EQ(contentsOf(import->extents()[i], {}), pattern(8, i)) << i;
}

TEST_F(SharedFolder, LosesTheSocketsOfTheDeadAndNothingElse) {
  Peer killed({"export", "host"}, path);
  Peer stopped({"export", "host"}, path);
  auto const stale = killed.readLine();
  auto const notASocket = "kvferry-" + randomId() + ".sock";
  std::set<std::string> const kept{socketOf(stopped.readLine()), notASocket};
  folder.write("/" + notASocket, "");
  killed.kill();
  stopped.suspend();
  ASSERT_TRUE(namesIn(path).contains(socketOf(stale)));
  EXPECT_TRUE(throws(ErrorCode::Unsupported, {"does not listen", "has ended"}, [&] { importFromElsewhere(stale); }));
  {
    auto const first = exportInto(path);
    auto const second = exportInto(path);
    EXPECT_EQ(differenceFromSample(*importFromElsewhere(first->reference())), "");
    EXPECT_EQ(differenceFromSample(*importFromElsewhere(second->reference())), "");
  }
  EXPECT_EQ(namesIn(path), kept);
}

TEST_F(SharedFolder, ThatIsMissingOrUnwritableIsNamed) {
  auto const missing = path + "/missing";
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {missing, "No such file"}, [&] { exportInto(missing); }));
  folder.write("/file", "");
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"Not a directory"}, [&] { exportInto(path + "/file"); }));
  auto const exported = exportInto(path);
  EXPECT_TRUE(throws(ErrorCode::Unsupported, {missing, "No such file"},
                     [&] { Import::open(fromElsewhere(exported->reference()), {.socketDir = missing}); }));

  auto const closed = path + "/closed";
  std::filesystem::create_directory(closed);
  std::filesystem::permissions(closed, std::filesystem::perms{0555});
  auto const answer =
      Peer(::geteuid() == 0 ? Words{"export", "host", "65534"} : Words{"export", "host"}, closed).readLine();
  if (answer.find("setuid") != std::string::npos) GTEST_SKIP() << answer;
  EXPECT_TRUE(answer.ends_with("socket folder " + closed + ": Permission denied")) << answer;
}

TEST_F(SharedFolder, RefusesAnotherUserAtBothEnds) {
  if (::geteuid() != 0) GTEST_SKIP() << "only root can start a process as another user";
  std::filesystem::permissions(path, std::filesystem::perms::all);
  auto const exported = exportInto(path);
  auto const answer = Peer({"import", fromElsewhere(exported->reference()), "65534"}, path).readLine();
  if (answer.find("setuid") != std::string::npos) GTEST_SKIP() << answer;
  EXPECT_NE(answer.find("another user"), std::string::npos) << answer;

  // No file's mode stops root, so here the two ends' own checks are all there is.
  Peer exporter({"export", "host", "65534"}, path);
  auto const reference = exporter.readLine();
  EXPECT_TRUE(throws(ErrorCode::Unsupported, {"socket in", "another user"}, [&] { importFromElsewhere(reference); }));
  SocketFolder const opened(path);
  sockaddr_un address{.sun_family = AF_UNIX};
  fmt::format("/proc/self/fd/{}/{}", opened.fd(), socketOf(reference)).copy(address.sun_path, sizeof address.sun_path);
  FileDescriptor const unchecking(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  ASSERT_EQ(::connect(unchecking.get(), reinterpret_cast<sockaddr*>(&address), sizeof address), 0);
  ::send(unchecking.get(), "?", 1, MSG_NOSIGNAL);
  char first = 0;
  EXPECT_LE(::recv(unchecking.get(), &first, 1, 0), 0);
}

TEST_F(SharedFolder, ATokenCannotLeadOutOfIt) {
  auto const exported = exportInto(path);
  auto const token = Reference::parse(exported->reference()).token;
  std::filesystem::create_directories(path + "/inner/kvferry-");
  EXPECT_TRUE(throws(ErrorCode::Unsupported, {"does not listen"},
                     [&] { SocketFolder(path + "/inner").connect("/../../kvferry-" + token); }));
}

TEST_F(SharedFolder, AStoppedExporterIsGivenUpOn) {
  Peer exporter({"export", "host"}, path);
  auto const token = Reference::parse(exporter.readLine()).token;
  exporter.suspend();
  DescriptorClient client(SocketFolder(path), token, 50ms);
  EXPECT_TRUE(throws(ErrorCode::Unsupported, {"did not answer"}, [&] { client.next(); }));
  exporter.kill();
  EXPECT_TRUE(throws(ErrorCode::Unsupported, {"has ended"}, [&] { client.next(); }));
}

TEST_F(SharedFolder, SilentImportersDelayNoOther) {
  Peer exporter({"export", "host"}, path);
  auto const reference = exporter.readLine();
  std::vector<FileDescriptor> silent;
  for (int round = 0; round < 3; ++round) {
    for (int i = 0; i < 100; ++i) silent.push_back(SocketFolder(path).connect(Reference::parse(reference).token));
    EXPECT_EQ(differenceFromSample(*importFromElsewhere(reference)), "");
  }
  char byte = 0;
  EXPECT_EQ(::recv(silent.front().get(), &byte, 1, 0), 0) << "the oldest made room";
}

TEST_F(SharedFolder, TellsTheImporterWhyThereIsNoDescriptor) {
  auto const token = randomId();
  auto const failing = []() -> FileDescriptor { fail(ErrorCode::System, "the driver is tired"); };
  DescriptorServer const server(SocketFolder(path), token, {failing});
  DescriptorClient client(SocketFolder(path), token);
  EXPECT_TRUE(throws(ErrorCode::Unsupported, {"the driver is tired"}, [&] { client.next(); }));
}

}  // namespace
}  // namespace kvferry::test
