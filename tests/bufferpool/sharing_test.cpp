#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "bufferpool/peer.hpp"
#include "sharing/manifest.hpp"
#include "support/expect.hpp"

namespace kvferry::test {
namespace {

using namespace detail;
using namespace detail::bufferpool;

testing::AssertionResult isRefused(std::string const& reference, std::string_view reason) {
  return throws(ErrorCode::Unsupported, {reason}, [&] { Import::open(reference, {}); });
}

testing::AssertionResult manifestIsRefused(std::string const& text, std::string_view reason) {
  auto const file = MemoryFile::holding(text);
  return isRefused(Reference::to(file).toString(), reason);
}

std::string poolMappings() {
  std::ifstream maps("/proc/self/maps");
  std::string found;
  for (std::string line; std::getline(maps, line);) {
    if (line.find("memfd:kvferry-") != std::string::npos) found += line + '\n';
  }
  return found;
}

auto openDescriptors() { return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}); }

TEST(Sharing, AnotherProcessesPoolIsMappedReadOnlyAndOutlivesIt) {
  Peer exporter({"export", "host"});
  auto const reference = exporter.readLine();
  auto const import = Import::open(reference, {});
  EXPECT_EQ(import->memory(), Memory::host());
  EXPECT_FALSE(import->isOnAnotherGpu());
  EXPECT_NE(poolMappings().find(" r--s "), std::string::npos);
  EXPECT_EQ(poolMappings().find(" rw-s "), std::string::npos);
  exporter.kill();
  EXPECT_EQ(differenceFromSample(*import), "");
  EXPECT_TRUE(isRefused(reference, "has ended"));
}

TEST(Sharing, WritesThroughAWritableImportReachTheExporter) {
  Peer exporter({"export", "host"});
  auto const import = Import::open(exporter.readLine(), {.writable = true});
  for (int const value : {42, 43}) {
    import->extents()[0].data[0] = static_cast<std::byte>(value);
    EXPECT_EQ(exporter.firstByte(), value);
  }
}

TEST(Sharing, ImportsOfOnePoolEndIndependentlyAndLeaveNothing) {
  Peer exporter({"export", "host"});
  auto const reference = exporter.readLine();
  auto const descriptors = openDescriptors();
  auto first = Import::open(reference, {});
  auto second = Import::open(reference, {});
  EXPECT_EQ(first->extents()[0].data, second->extents()[0].data);
  first.reset();
  EXPECT_EQ(differenceFromSample(*second), "");
  second.reset();
  EXPECT_EQ(poolMappings(), "");
  EXPECT_EQ(openDescriptors(), descriptors);
}

TEST(Sharing, AnExportKeepsItsAllocationsAlive) {
  auto pool = std::make_unique<SamplePool>(Memory::host());
  auto const exported = Export::create({}, pool->extents, SamplePool::note());
  pool.reset();
  EXPECT_EQ(Peer({"import", exported->reference()}).readLine(), "ok");
}

TEST(Sharing, AnImportInTheExportingProcessSharesTheAllocations) {
  auto pool = std::make_unique<SamplePool>(Memory::host());
  std::weak_ptr const allocation = pool->large;
  auto exported = Export::create({}, pool->extents, SamplePool::note());
  auto const reference = exported->reference();
  auto import = Import::open(reference, {});
  EXPECT_EQ(import->extents()[3].data, pool->extents[3].data);
  pool.reset();
  exported.reset();
  EXPECT_EQ(differenceFromSample(*import), "");
  EXPECT_TRUE(isRefused(reference, "withdrawn"));
  import.reset();
  EXPECT_TRUE(allocation.expired());
}

TEST(Sharing, OnlyMemoryInsideAnExportableAllocationIsExported) {
  Contents heap(100);
  auto const plain = Allocation::plain({}, 100);
  auto const pool = Allocation::exportable({}, 100);
  Extent const freed{Allocation::exportable({}, 100)->data(), 1};
  for (Extent const extent : {Extent{heap.data(), 100}, Extent{plain->data(), 100}, Extent{pool->data() + 1, 100},
                              Extent{pool->data() + 1, ~Bytes{0}}, freed}) {
    EXPECT_TRUE(throws(ErrorCode::Unsupported, {"kvferry allocated"}, [&] { Export::create({}, {&extent, 1}, ""); }));
  }
}

TEST(Sharing, AnotherUserIsRefusedInBothDirections) {
  if (::geteuid() != 0) GTEST_SKIP() << "only root can start a process as another user";
  SamplePool const pool(Memory::host());
  auto const exported = Export::create({}, pool.extents, SamplePool::note());
  auto const answer = Peer({"import", exported->reference(), "65534"}).readLine();
  if (answer.find("setuid") != std::string::npos) GTEST_SKIP() << answer;
  EXPECT_NE(answer.find("another user"), std::string::npos) << answer;

  Peer exporter({"export", "host", "65534"});
  EXPECT_TRUE(isRefused(exporter.readLine(), "another user"));
}

TEST(Sharing, BadReferencesAreRefusedWithTheReason) {
  Peer exporter({"export", "host"});
  auto const text = exporter.readLine();
  auto const changed = [&](auto member, auto value) {
    auto reference = Reference::parse(text);
    reference.*member = value;
    return reference.toString();
  };
  EXPECT_TRUE(isRefused(changed(&Reference::bootId, "other"), "another host"));
  EXPECT_TRUE(isRefused(changed(&Reference::token, randomId()), "does not hold"));
  EXPECT_TRUE(isRefused(changed(&Reference::fd, STDIN_FILENO), "does not hold"));
  EXPECT_TRUE(isRefused(changed(&Reference::pid, 1 << 30), "PID namespace"));
  for (auto const& malformed : {std::string(), text + ":1", "x" + text, text.substr(0, 20),
                                changed(&Reference::pid, -1), std::string(100000, '7')}) {
    EXPECT_TRUE(isRefused(malformed, "not a reference"));
  }
  EXPECT_EQ(differenceFromSample(*Import::open(text, {})), "");
}

TEST(Sharing, BadManifestsAreRefusedWithTheReason) {
  for (char const* text :
       {"", "{", "[]", R"({"gpu":"","regions":[{"fd":"3"}],"pieces":[]})",
        R"({"gpu":"x","regions":[{"segments":[]}],"pieces":[]})",
        R"({"gpu":"x","regions":[{"segments":[2,0]}],"pieces":[]})",
        R"({"gpu":"x","regions":[{"segments":[2,18446744073709551615]}],"pieces":[]})",
        R"({"gpu":"x","regions":[{"handle":[1]}],"pieces":[]})", R"({"gpu":"","regions":[],"pieces":[[0]]})"}) {
    EXPECT_TRUE(manifestIsRefused(text, "malformed")) << text;
  }
  EXPECT_TRUE(manifestIsRefused(Manifest{.gpuUuid = "GPU-none"}.toString(), "GPU-none"));

  auto const pool = MemoryFile::zeroed(4_KiB);
  for (Manifest::Piece const piece : {Manifest::Piece{1, 0, 1}, {0, 1, 4_KiB}, {0, ~Bytes{0}, 2}, {0, 2, ~Bytes{0}}}) {
    Manifest const manifest{.regions = {{pool.fd.get(), pool.token}}, .pieces = {piece}};
    EXPECT_TRUE(manifestIsRefused(manifest.toString(), "outside"));
  }

  FileDescriptor const unsealed(::memfd_create("kvferry-loose", MFD_CLOEXEC));
  EXPECT_TRUE(manifestIsRefused(Manifest{.regions = {{unsealed.get(), "loose"}}}.toString(), "not sealed"));
}

TEST(Sharing, APoolCannotBeResizedUnderItsImporters) {
  auto const pool = MemoryFile::zeroed(8_KiB);
  EXPECT_NE(::ftruncate(pool.fd.get(), 4096), 0);
  EXPECT_NE(::ftruncate(pool.fd.get(), 16384), 0);
}

}  // namespace
}  // namespace kvferry::test
