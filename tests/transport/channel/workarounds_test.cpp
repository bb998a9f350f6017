#include "ucx/workarounds.hpp"

#include <gtest/gtest.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <atomic>
#include <optional>
#include <thread>

#include "support/child.hpp"

namespace kvferry::test {
namespace {

namespace ucx = detail::transport::ucx;

// What UCX 1.13.1 and 1.22.0 printed. The endpoints' tables of protocols are cut short.
constexpr char const* kContext13 = R"(
# UCP context
#
#     component 0  :  self
#     component 1  :  tcp
#     component 2  :  sysv
#     component 3  :  posix
#     component 4  :  ib
#     component 5  :  rdmacm
#     component 6  :  cma
#
#            md 0  :  component 1  tcp
#            md 1  :  component 3  posix
#            md 2  :  component 6  cma
#
#      resource 0  :  md 0  dev 0  flags -- tcp/lo
#      resource 1  :  md 1  dev 1  flags -- posix/memory
#      resource 2  :  md 2  dev 1  flags -- cma/memory
#
)";

constexpr char const* kTcpEndpoint13 = R"(
# UCP endpoint
#
#               peer: <no debug data>
#                 lane[0]:  0:tcp/lo.0 md[0]                -> md[0]/tcp/sysdev[255] am am_bw#0 keepalive wireup
#
#                 am_send: 0..<egr/short>..8185..<egr/zcopy>..20553..<rndv>..(inf)
#
#                  rma_bw: mds rndv_rkey_size 9
#
)";

constexpr char const* kPosixEndpoint13 = R"(
# UCP endpoint
#
#               peer: <no debug data>
#                 lane[0]:  0:posix/memory.0 md[0]          -> md[0]/posix/sysdev[255] am am_bw#0 keepalive
#
#                 am_send: 0..<egr/short>..93..<egr/bcopy>..8256..<rndv>..(inf)
#
#                  rma_bw: mds rndv_rkey_size 9
#
)";

constexpr char const* kContext22 = R"(
# UCP context
#
#     component 0  :  self
#     component 1  :  tcp
#     component 2  :  sysv
#     component 3  :  posix
#     component 4  :  cma
#
#            md 0  :  component 1  tcp
#            md 1  :  component 3  posix
#            md 2  :  component 4  cma
#
#      resource 0  :  md 0  dev 0  flags -- tcp/lo
#      resource 1  :  md 1  dev 1  flags -- posix/memory
#      resource 2  :  md 2  dev 1  flags -- cma/memory
#
)";

constexpr char const* kTcpEndpoint22 = R"(
# UCP endpoint
#
#               peer: <no debug data>
#                 lane[0]:  0:tcp/lo.0 md[0]                -> md[0]/tcp/sysdev[255] seg 4294967295 am keepalive wireup
#
# +--------------+--------------------------------------------+--------+
# | ucp_context_0 intra-node cfg#0                                     |
# | active message by ucp_am_send*(fast-completion) from host memory   |
# +--------------+--------------------------------------------+--------+
# |    Range     |                Description                 | Config |
# +--------------+--------------------------------------------+--------+
# |      0..8184 | short                                      | tcp/lo |
# | 8185..262143 | multi-frag copy-in                         | tcp/lo |
)";

constexpr char const* kPosixEndpoint22 = R"(
# UCP endpoint
#
#               peer: <no debug data>
#                 lane[0]:  0:posix/memory.0 md[0]          -> md[0]/posix/sysdev[255] seg 4294967295 am keepalive
#
# +--------------+--------------------------------------------+--------------+
# | ucp_context_0 intra-node cfg#0                                           |
# | active message by ucp_am_send*(fast-completion) from host memory         |
# +--------------+--------------------------------------------+--------------+
# |    Range     |                Description                 |    Config    |
# +--------------+--------------------------------------------+--------------+
# |        0..92 | short                                      | posix/memory |
# |     93..8248 | copy-in                                    | posix/memory |
)";

TEST(UcxText, CapturedContextsListTheirDevices) {
  for (char const* text : {kContext13, kContext22}) {
    auto const resources = ucx::parseContextInfo(text);
    EXPECT_EQ(resources.devices, (std::vector<std::string>{"tcp/lo", "posix/memory", "cma/memory"}));
    EXPECT_EQ(resources.rdmaDomains, 0U);
  }
}

TEST(UcxText, CapturedEndpointsNameTheirLinks) {
  for (auto const& [text, link] : {std::pair{kTcpEndpoint13, Link::Tcp},
                                   {kTcpEndpoint22, Link::Tcp},
                                   {kPosixEndpoint13, Link::SharedMemory},
                                   {kPosixEndpoint22, Link::SharedMemory}}) {
    auto const transports = ucx::parseEndpointInfo(text);
    EXPECT_EQ(transports.messages, link) << text;
    EXPECT_FALSE(transports.rdmaReads || transports.cudaIpc) << text;
  }
}

// These lines are made up in the captured form, with the names that UCX gives to hardware.
TEST(UcxText, RdmaAndCudaIpcCountOnlyWhereTheyCarryData) {
  auto const resources = ucx::parseContextInfo(
      "#      resource 9  :  md 1  dev 1  flags -- tcp/ib0\n"
      "#      resource 10 :  md 5  dev 2  flags -- rc_mlx5/mlx5_0:1\n");
  EXPECT_EQ(resources.devices.back(), "rc_mlx5/mlx5_0:1");
  EXPECT_EQ(resources.rdmaDomains, 1U << 5U);

  auto const rdma = ucx::parseEndpointInfo(
      "#   lane[0]:  4:rc_mlx5/mlx5_0:1.0 md[5] -> md[5]/ib/sysdev[2] rma_bw#0 am am_bw#0\n"
      "#   lane[1]:  0:tcp/eth0.0 md[0] -> md[0]/tcp/sysdev[255] keepalive\n");
  EXPECT_TRUE(rdma.messages == Link::Rdma && rdma.rdmaReads && !rdma.cudaIpc);
  auto const ipc = ucx::parseEndpointInfo(
      "#   lane[0]:  1:posix/memory.0 md[1] -> md[1]/posix/sysdev[255] am\n"
      "#   lane[1]:  3:cuda_ipc/cuda.0 md[3] -> md[3]/cuda_ipc/sysdev[0] rma_bw#0\n"
      "#   lane[2]:  5:ud_verbs/mlx5_0:1.0 md[5] -> md[5]/ib/sysdev[2] keepalive\n");
  EXPECT_TRUE(ipc.messages == Link::SharedMemory && !ipc.rdmaReads && ipc.cudaIpc);
}

TEST(UcxText, WhatIsNotRecognisedIsUnknown) {
  for (char const* text : {"", "# path 0: tcp/lo am\n", "#  lane[0]:  0:pigeon/loft0.0 md[0] -> md[0]/pigeon am\n",
                           "#  lane[0]:  0:tcp/lo.0 md[0] -> md[0]/tcp messages\n", "#  resource 0 : tcp/lo\n",
                           "#  resource 0  :  md 0  tcp on lo\n"}) {
    EXPECT_EQ(ucx::parseEndpointInfo(text).messages, Link::None) << text;
    EXPECT_TRUE(ucx::parseContextInfo(text).devices.empty()) << text;
  }
}

TEST(UcxText, AMissingTransportIsToldFromADeadPeer) {
  // As both releases logged it.
  EXPECT_TRUE(ucx::saysNoCommonTransport(
      "  no active messages transport to <no debug data>: posix/memory - no peer failure handler"));
  EXPECT_FALSE(ucx::saysNoCommonTransport("connect(fd=21, dest_addr=127.0.0.1:40000) failed: Connection refused"));
}

bool isShutDown(SocketPair const& pair) { return ::send(pair.ours.get(), "x", 1, MSG_NOSIGNAL) < 0; }

TEST(DialledSockets, ShutsDownOnlyWhatWasDialledAndNeverUsesANumberThatAnotherThreadHasTaken) {
  auto const watch = [](detail::FileDescriptor const& epoll, detail::FileDescriptor const& fd, std::uint32_t events) {
    epoll_event interest{.events = events};
    EXPECT_EQ(epoll_ctl(epoll.get(), EPOLL_CTL_ADD, fd.get(), &interest), 0);
  };
  detail::FileDescriptor const worker(epoll_create1(0)), interface(epoll_create1(0));
  SocketPair earlier(SOCK_STREAM), dialled(SOCK_STREAM), closedByUcx(SOCK_STREAM);
  watch(worker, interface, EPOLLIN);
  watch(interface, earlier.ours, EPOLLOUT);
  ucx::DialledSockets sockets;
  sockets.beforeDialling(worker.get());
  watch(interface, dialled.ours, EPOLLOUT);
  watch(interface, closedByUcx.ours, EPOLLOUT);
  sockets.afterDialling(worker.get());

  int const number = closedByUcx.ours.get();
  closedByUcx.ours = {};
  // Relaxed, so that ThreadSanitizer sees no order between the threads, as between two lanes.
  std::atomic<bool> taken = false;
  std::optional<SocketPair> another;
  std::thread otherLane([&] {
    another.emplace(SOCK_STREAM);
    taken.store(true, std::memory_order_relaxed);
  });
  while (!taken.load(std::memory_order_relaxed)) std::this_thread::yield();
  sockets.shutDown();
  otherLane.join();

  ASSERT_EQ(another->ours.get(), number);
  EXPECT_FALSE(isShutDown(*another));
  EXPECT_FALSE(isShutDown(earlier));
  EXPECT_TRUE(isShutDown(dialled));
}

}  // namespace
}  // namespace kvferry::test
