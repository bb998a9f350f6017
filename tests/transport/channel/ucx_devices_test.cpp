// Which RDMA ports UCX is given, on machines that are made up.

#include <fmt/core.h>

#include <cstdlib>
#include "support/expect.hpp"
#include "support/files.hpp"
#include "ucx/devices.hpp"
#include "ucx/topology.hpp"

namespace kvferry::test {
namespace {

using detail::findRdmaPorts;
using detail::RdmaPort;
using detail::transport::ucx::netDevices;
using detail::transport::ucx::PciTopology;
using detail::transport::ucx::Surroundings;

std::vector<RdmaPort> mlx5Ports(unsigned count) {
  std::vector<RdmaPort> ports(count);
  for (unsigned i = 0; i < count; ++i) ports[i].name = fmt::format("mlx5_{}:1", i);
  return ports;
}

Surroundings machineWith(std::string const& topology, std::vector<RdmaPort> ports, std::string const& gpu) {
  auto const xml = readFile(fmt::format("{}/{}.xml", KVFERRY_TEST_TOPOLOGIES, topology));
  EXPECT_FALSE(xml.empty());
  return {.ports = std::move(ports),
          .nearGpu = [machine = PciTopology(xml), gpu](auto const& names) { return machine.nearest(names, gpu); }};
}

std::string portsChosen(Surroundings const& machine, std::string const& dataInterface = {}) {
  return netDevices({.withoutTcp = true, .dataInterface = dataInterface}, machine).names;
}

TEST(UcxDevices, AGpuTakesTheAdapterOnItsSwitch) {
  for (unsigned gpu = 0; gpu < 8; ++gpu) {
    auto const machine = machineWith("hgx", mlx5Ports(10), fmt::format("0000:{}2:00.0", gpu + 1));
    EXPECT_EQ(portsChosen(machine), fmt::format("mlx5_{}:1", gpu));
    EXPECT_EQ(netDevices({}, machine).names, fmt::format("lo,mlx5_{}:1", gpu));
    EXPECT_TRUE(netDevices({.listenHost = "::"}, machine).names.starts_with("lo,"));
    EXPECT_TRUE(netDevices({.listenHost = "::"}, machine).names.ends_with(fmt::format(",mlx5_{}:1", gpu)));
  }
}

TEST(UcxDevices, WithoutThatAdapterItTakesThoseOfItsHostBridgeThenOfItsSocketThenAll) {
  auto machine = machineWith("hgx", mlx5Ports(10), "0000:12:00.0");
  machine.ports[0].usable = false;
  EXPECT_EQ(portsChosen(machine), "mlx5_8:1");
  machine.ports[8].usable = false;
  EXPECT_EQ(portsChosen(machine), "mlx5_1:1,mlx5_2:1,mlx5_3:1");
  for (unsigned const port : {1, 2, 3}) machine.ports[port].usable = false;
  EXPECT_EQ(portsChosen(machine), "mlx5_4:1,mlx5_5:1,mlx5_6:1,mlx5_7:1,mlx5_9:1");
}

TEST(UcxDevices, AGpuOnAHostBridgeOfItsOwnTakesEveryPortOfItsSocket) {
  auto ports = mlx5Ports(4);
  ports.push_back({"mlx5_3:2"});
  EXPECT_EQ(portsChosen(machineWith("gb200", ports, "0009:01:00.0")), "mlx5_0:1,mlx5_1:1");
  EXPECT_EQ(portsChosen(machineWith("gb200", ports, "0018:01:00.0")), "mlx5_2:1,mlx5_3:1,mlx5_3:2");
}

TEST(UcxDevices, EveryPortIsUsedWhereNothingIsKnownOrTheCacheIsOnTheHost) {
  std::string const all = "mlx5_0:1,mlx5_1:1";
  EXPECT_EQ(portsChosen(machineWith("no_pci", mlx5Ports(2), "0000:12:00.0")), all);
  EXPECT_EQ(portsChosen(machineWith("hgx", mlx5Ports(2), "0000:ff:00.0")), all);
  EXPECT_EQ(portsChosen(machineWith("hgx", mlx5Ports(2), "")), all);
  EXPECT_EQ(portsChosen(machineWith("hgx", {{"rxe0:1"}, {"rxe1:1"}}, "0000:12:00.0")), "rxe0:1,rxe1:1");
  EXPECT_EQ(portsChosen({.ports = mlx5Ports(2)}), all);
  EXPECT_EQ(portsChosen({}), "none");

  std::vector<std::string> const absent{"absent_0:1", "absent_1:1"};
  EXPECT_EQ(PciTopology("<topology").nearest(absent, "0000:12:00.0"), absent);
  EXPECT_EQ(PciTopology::ofThisMachine().nearest(absent, "0000:00:00.0"), absent);
}

TEST(UcxDevices, TheDataInterfaceWinsOverTheUsersVariableAndThatOverTheTopology) {
  auto machine = machineWith("hgx", mlx5Ports(3), "0000:12:00.0");
  EXPECT_EQ(portsChosen(machine, "lo"), "mlx5_0:1");
  for (auto const& [variable, chosen] : {std::pair{"all", "mlx5_0:1,mlx5_1:1,mlx5_2:1"},
                                         {"eth0,mlx5_1:1", "mlx5_1:1"},
                                         {"mlx5_1", "mlx5_1:1"},
                                         {"^mlx5_0:1", "mlx5_1:1,mlx5_2:1"},
                                         {"eth0", "none"}}) {
    machine.userDevices = variable;
    EXPECT_EQ(portsChosen(machine), chosen);
    EXPECT_EQ(netDevices({}, machine).names, "");
    EXPECT_EQ(portsChosen(machine, "lo,mlx5_2:1"), "mlx5_2:1");
    EXPECT_EQ(netDevices({.dataInterface = "lo,mlx5_2:1"}, machine).names, "lo,mlx5_2:1");
  }
}

TEST(UcxDevices, EfaIsLeftOutWhateverIsAsked) {
  auto machine =
      machineWith("efa", {{.name = "rdmap19s0:1", .efa = true}, {.name = "rdmap35s0:1", .efa = true}}, "0000:11:00.0");
  ASSERT_EQ(machine.nearGpu({"rdmap19s0:1", "rdmap35s0:1"}), std::vector<std::string>{"rdmap19s0:1"});
  for (char const* variable : {static_cast<char const*>(nullptr), "all", "lo,rdmap19s0:1", "^rdmap19s0:1"}) {
    machine.userDevices = variable;
    EXPECT_EQ(portsChosen(machine), "none");
    for (char const* host : {"127.0.0.1", "0.0.0.0", "::"}) {
      auto const names = netDevices({.listenHost = host}, machine).names;
      EXPECT_TRUE(names.starts_with("lo") && names.find("rdmap") == std::string::npos) << names;
    }
  }
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"is an EFA device"}, [&] { portsChosen(machine, "rdmap19s0:1"); }));
}

TEST(UcxDevices, APortIsUsableIfItIsUpAndItsDeviceIsInThisContainer) {
  ScratchFolder const root;
  auto const add = [&](std::string const& name, char const* state, std::string const& verbs, bool inDev) {
    root.write("/sys/class/infiniband/" + name + "/ports/1/state", state);
    if (!verbs.empty()) root.write("/sys/class/infiniband/" + name + "/device/infiniband_verbs/" + verbs + "/dev", "");
    if (inDev) root.write("/dev/infiniband/" + verbs, "");
  };
  add("rxe0", "4: ACTIVE\n", "", false);
  add("mlx5_2", "4: ACTIVE\n", "uverbs2", false);
  add("mlx5_1", "1: DOWN\n", "uverbs1", true);
  add("mlx5_0", "4: ACTIVE\n", "uverbs0", true);
  add("rdmap19s0", "4: ACTIVE\n", "uverbs3", true);
  std::filesystem::create_symlink("../../bus/pci/drivers/efa",
                                  root.path() + "/sys/class/infiniband/rdmap19s0/device/driver");
  std::string found;
  for (auto const& port : findRdmaPorts(root.path())) {
    found += fmt::format("{}{}{}; ", port.name, port.efa ? " EFA" : "", port.usable ? "" : " unusable");
  }
  EXPECT_EQ(found, "mlx5_0:1; mlx5_1:1 unusable; mlx5_2:1 unusable; rdmap19s0:1 EFA; rxe0:1; ");
}

TEST(NcclInterface, IsTheDataInterfaceOrThatOfTheListenAddressUnlessTheUserNamesOne) {
  constexpr char const* kName = "NCCL_SOCKET_IFNAME";
  auto const chosen = [&](std::string const& listenHost, std::string const& dataInterface) {
    detail::selectNcclInterface(listenHost, dataInterface);
    char const* const value = std::getenv(kName);
    std::string text = value != nullptr ? value : "unset";
    ::unsetenv(kName);
    return text;
  };
  ::setenv(kName, "theirs", 1);
  EXPECT_EQ(chosen("127.0.0.1", "eth7"), "theirs");
  EXPECT_EQ(chosen("127.0.0.1", "eth7"), "=eth7");
  EXPECT_EQ(chosen("127.0.0.9", ""), "=lo");
  EXPECT_EQ(chosen("localhost", ""), "=lo");
  EXPECT_EQ(chosen("0.0.0.0", ""), "unset");
}

}  // namespace
}  // namespace kvferry::test
