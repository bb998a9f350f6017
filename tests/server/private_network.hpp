#pragma once

#include <fcntl.h>
#include <sched.h>

#include "support/process.hpp"

namespace kvferry::test {

/// Addresses of the private network that are not loopback, so that a caller seems to be on another host.
inline constexpr char const* kOuterIpv4 = "192.0.2.1";
inline constexpr char const* kOuterIpv6 = "2001:db8::1";

/// Puts this thread, and the threads and processes that it starts, in a network namespace that leads nowhere.
class InPrivateNetwork : public testing::Test {
 protected:
  void SetUp() override {
    if (::unshare(CLONE_NEWNET) != 0) GTEST_SKIP() << "it needs the right to make a network namespace";
    auto const made = runShell(std::string("set -e; PATH=$PATH:/usr/sbin:/sbin; ip link set lo up; ip address add ") +
                               kOuterIpv4 + " dev lo");
    ASSERT_EQ(made.exitCode, 0) << made.err;
  }

  void TearDown() override { ::setns(home_.get(), CLONE_NEWNET); }

  /// False on a machine without IPv6.
  static bool addIpv6() {
    return runShell(std::string("PATH=$PATH:/usr/sbin:/sbin; ip address add ") + kOuterIpv6 + " dev lo nodad")
               .exitCode == 0;
  }

 private:
  detail::FileDescriptor home_{::open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC)};
};

}  // namespace kvferry::test
