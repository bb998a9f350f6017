#include "kvferry/detail/cgroups.hpp"

#include "support/files.hpp"

namespace kvferry::test {
namespace {

using detail::cgroupCoreQuota;
using detail::cgroupMemoryLimit;

TEST(Cgroups, TheLowestLimitsOfAllAncestorsHold) {
  ScratchFolder const root;
  root.write("/proc/self/cgroup", "0::/pod/box\n");
  root.write("/sys/fs/cgroup/pod/box/memory.max", "max\n");
  root.write("/sys/fs/cgroup/pod/box/cpu.max", "max 100000\n");
  EXPECT_EQ(cgroupMemoryLimit(root.path()), std::nullopt);
  EXPECT_EQ(cgroupCoreQuota(root.path()), std::nullopt);

  root.write("/sys/fs/cgroup/pod/memory.max", "1073741824\n");
  root.write("/sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
  root.write("/sys/fs/cgroup/cpu.max", "800000 100000\n");
  EXPECT_EQ(cgroupMemoryLimit(root.path()), 1_GiB);
  EXPECT_EQ(cgroupCoreQuota(root.path()), 3U);
}

TEST(Cgroups, VersionOneIsReadForTheRightControllerAtAContainersMountPoint) {
  ScratchFolder const root;
  root.write("/proc/self/cgroup", "6:cpuset:/other\n5:cpu,cpuacct:/docker/x\n4:memory:/docker/x\n0::/\n");
  root.write("/sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  root.write("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  root.write("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "50000\n");
  root.write("/sys/fs/cgroup/cpu/other/cpu.cfs_quota_us", "50000\n");
  root.write("/sys/fs/cgroup/cpu/other/cpu.cfs_period_us", "50000\n");
  EXPECT_EQ(cgroupMemoryLimit(root.path()), std::nullopt);
  EXPECT_EQ(cgroupCoreQuota(root.path()), std::nullopt);

  root.write("/sys/fs/cgroup/memory/memory.limit_in_bytes", "4096\n");
  root.write("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000\n");
  EXPECT_EQ(cgroupMemoryLimit(root.path()), 4_KiB);
  EXPECT_EQ(cgroupCoreQuota(root.path()), 4U);
}

}  // namespace
}  // namespace kvferry::test
