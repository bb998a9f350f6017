#include "bufferpool/peer.hpp"

#include <gtest/gtest.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <iostream>
#include <random>

#include "kvferry/detail/fail.hpp"
#include "sharing/manifest.hpp"

namespace kvferry::test {
namespace {

using namespace detail;

constexpr std::array<Bytes, 4> kSampleSizes{1_MiB, 0, 5000, 2_MiB + 3};

void serveExport(Memory memory, std::string const& socketDir) {
  SamplePool const pool(memory, socketDir.empty() ? Allocation::Reach::PidNamespace : Allocation::Reach::SocketFolder);
  auto const exported = Export::create(memory, pool.extents, SamplePool::note(), socketDir);
  std::cout << exported->reference() << std::endl;
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << std::to_integer<int>(contentsOf(pool.extents[0], memory)[0]) << std::endl;
  }
}

[[noreturn]] void runPeer(std::string const& socketDir, std::vector<std::string> const& arguments) {
  try {
    if (arguments.size() > 2 && ::setuid(static_cast<uid_t>(std::stoul(arguments[2]))) != 0) failSystem("setuid");
    if (arguments[0] == "export") {
      serveExport(Memory(arguments[1]), socketDir);
    } else {
      auto const difference = differenceFromSample(*Import::open(arguments[1], {.socketDir = socketDir}));
      std::cout << (difference.empty() ? "ok" : difference) << std::endl;
    }
  } catch (Error const& error) {
    std::cout << toString(error.code()) << ": " << error.what() << std::endl;
  }
  // LeakSanitizer cannot inspect a process that has changed its user.
  ::_exit(0);
}

}  // namespace

Contents pattern(Bytes size, unsigned seed) {
  std::minstd_rand random(seed + 1);
  Contents contents(size);
  for (auto& byte : contents) byte = static_cast<std::byte>(random() >> 8U);
  return contents;
}

Contents contentsOf(Extent extent, Memory memory) {
  Contents contents(extent.size);
  copyBytes(contents.data(), Memory::host(), extent.data, memory, extent.size);
  return contents;
}

SamplePool::SamplePool(Memory memory, Allocation::Reach reach)
    : large(Allocation::exportable(memory, 4_MiB + 100, reach)),
      small(Allocation::exportable(memory, 6000, reach)),
      extents{{large->data(), kSampleSizes[0]},
              {},
              {small->data() + 1000, kSampleSizes[2]},
              {large->data() + 2_MiB + 97, kSampleSizes[3]}} {
  for (unsigned i = 0; i < extents.size(); ++i) {
    copyBytes(extents[i].data, memory, pattern(extents[i].size, i).data(), Memory::host(), extents[i].size);
  }
}

std::string SamplePool::note() { return {"two\nlines\0\xff", 11}; }

std::string differenceFromSample(Import const& import) {
  if (import.note() != SamplePool::note()) return "the note differs";
  if (import.extents().size() != kSampleSizes.size()) return "the number of extents differs";
  for (unsigned i = 0; i < kSampleSizes.size(); ++i) {
    if (contentsOf(import.extents()[i], import.memory()) != pattern(kSampleSizes[i], i)) {
      return fmt::format("extent {} differs", i);
    }
  }
  return {};
}

std::string fromElsewhere(std::string const& reference) {
  auto moved = bufferpool::Reference::parse(reference);
  moved.pid = 1 << 30;
  return moved.toString();
}

Peer::Peer(Words const& arguments, std::string const& socketDir)
    : sockets_(SOCK_STREAM),
      child_({.command = Words{"/proc/self/exe", "--peer", socketDir} + arguments,
              .input = sockets_.theirs.get(),
              .output = sockets_.theirs.get()}) {
  sockets_.theirs = {};
}

int Peer::firstByte() const {
  ::send(sockets_.ours.get(), "\n", 1, MSG_NOSIGNAL);
  return std::stoi(readLine());
}

}  // namespace kvferry::test

int main(int count, char** arguments) {
  if (count > 4 && std::string_view(arguments[1]) == "--peer")
    kvferry::test::runPeer(arguments[2], {arguments + 3, arguments + count});
  testing::InitGoogleTest(&count, arguments);
  return RUN_ALL_TESTS();
}
