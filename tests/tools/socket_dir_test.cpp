#include <fmt/ranges.h>

#include "kvferry/client.hpp"
#include "kvferry/detail/allocation.hpp"
#include "support/gpu.hpp"
#include "tools/private_loopback.hpp"
#include "tools/program.hpp"

namespace kvferry::test {
namespace {

/// Servers as containers have them: each in PID, IPC, mount and network namespaces of its own, with its own /dev/shm,
/// and with the socket folder mounted at a path of its own. A namespace that this machine does not give is left out.
class OnlyAFolderInCommon : public testing::Test {
 protected:
  struct Container {
    PrivateLoopback network;
    ScratchFolder mountPoint;
    std::optional<Server> server;
  };

  void SetUp() override {
    if (!runs(unshare_ + Words{"--ipc", "true"})) unshare_ = unshare_ + Words{"--user", "--map-root-user"};
    addIfItRuns("PID", {"--pid", "--fork", "--kill-child", "--mount-proc"});
    addIfItRuns("IPC", {"--ipc"});
    mounts_ = runs(unshare_ + mounting(context) + Words{"true"});
    if (!mounts_) missing_.emplace_back("mount");
    if (!context.network.isPrivate() || !generation.network.isPrivate()) missing_.emplace_back("network");
    if (!runs(unshare_ + Words{"true"})) unshare_.clear();
  }

  void moveCachesAndRestart(std::string const& memory, Link link) {
    startContext(memory);
    start(generation, {"--memory", memory});
    expectDirect(link);
    startContext(memory);
    expectDirect(link);
    start(generation, {"--memory", memory});
    expectDirect(link);
    expectAnEngineToAttach(generation);
    expectDoctorToFindTheFolder(memory);
    if (!missing_.empty() && !HasFailure()) {
      GTEST_SKIP() << fmt::format("it passed, but without namespaces of these kinds: {}", fmt::join(missing_, ", "));
    }
  }

  ScratchFolder const sockets;
  Container context;
  Container generation;

 private:
  static bool runs(Words const& command) { return Finished(command).exitCode == 0; }

  void addIfItRuns(char const* kind, Words const& flags) {
    if (runs(unshare_ + flags + Words{"true"})) {
      unshare_ = unshare_ + flags;
    } else {
      missing_.emplace_back(kind);
    }
  }

  Words mounting(Container const& container) const {
    return {"--mount",      "sh",
            "-c",           R"(mount --bind "$0" "$1" && mount -t tmpfs tmpfs /dev/shm && shift && exec "$@")",
            sockets.path(), container.mountPoint.path()};
  }

  /// Kills the server that it had.
  void start(Container& container, Words const& flags) const {
    container.server.reset();
    auto const& folder = mounts_ ? container.mountPoint : sockets;
    auto const command = unshare_ + (mounts_ ? mounting(container) : Words{}) +
                         serveCommand(flags + Words{"--socket-dir", folder.path()});
    container.network.inside([&] { container.server.emplace(command); });
  }

  void startContext(std::string const& memory) {
    published_.emplace(generation.network);
    start(context, {"--memory", memory, "--advertise", published_->address()});
    published_->leadTo(context.network, detail::Address::parse(context.server->listen));
  }

  void expectDirect(Link link) {
    std::vector<std::byte> bytes;
    auto const ticket = context.network.inside([&] {
      Client client(context.server->http);
      auto const source = client.allocate(40);
      for (std::size_t i = 0; i < source.kvBytes; ++i) bytes.push_back(static_cast<std::byte>((i + requests_) % 251));
      client.put(source.id, bytes);
      return client.offer(source.id);
    });
    ++requests_;
    generation.network.inside([&] {
      Client client(generation.server->http);
      auto const copy = client.wait(client.fetch(ticket).id, std::chrono::minutes(1));
      auto const& outcome = copy.fetch.value();
      ASSERT_TRUE(outcome.ok()) << outcome.error->what();
      EXPECT_EQ(outcome.route.path, Path::Direct) << outcome.route.reason;
      EXPECT_EQ(outcome.route.link, link);
      EXPECT_TRUE(client.get(copy.id) == bytes);
    });
  }

  void expectAnEngineToAttach(Container const& container) const {
    container.network.inside([&] {
      Client engine(container.server->http, {.socketDir = sockets.path()});
      auto const pool = engine.attach();
      auto const sequence = engine.allocate(1);
      auto const& region = pool.groups[0].regions[0];
      auto* const cell = static_cast<std::byte*>(region.base) + sequence.tables[0].ids[0] * region.blockStride;
      detail::fillBytes(cell, pool.memory, std::byte{255}, 1);
      engine.markReady(sequence.id);
      EXPECT_EQ(engine.get(sequence.id).at(0), std::byte{255});
    });
  }

  /// As `docker compose exec generation kvferry doctor` runs it: with the server's variables, and no flag.
  void expectDoctorToFindTheFolder(std::string const& memory) const {
    generation.network.inside([&] {
      Finished const doctor(unshare_ + kvferry({"doctor", "--json", "--timeout=40s", "--peer", published_->address()}),
                            {"KVFERRY_MEMORY=" + memory, "KVFERRY_SOCKET_DIR=" + sockets.path()});
      ASSERT_EQ(doctor.exitCode, 0) << doctor.out << doctor.err;
      EXPECT_EQ(doctor.parsed().at("peer").at("path"), "direct") << doctor.out;
    });
  }

  Words unshare_{"unshare"};
  bool mounts_ = false;
  Words missing_;
  std::size_t requests_ = 0;
  std::optional<PublishedPort> published_;
};

TEST_F(OnlyAFolderInCommon, ServersTakeTheDirectPath) { moveCachesAndRestart("host", Link::SharedMemory); }

TEST_F(OnlyAFolderInCommon, ServersTakeTheDirectPathOnAGpu) {
  KVFERRY_NEEDS_GPU();
  moveCachesAndRestart("cuda:0", Link::CudaIpc);
}

}  // namespace
}  // namespace kvferry::test
