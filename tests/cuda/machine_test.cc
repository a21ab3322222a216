// What the agent makes of a machine's GPUs, through the stand-in for NVML.
#include <sched.h>

#include <cstdlib>
#include <filesystem>
#include <thread>

#include "base/file.h"
#include "fit/hardware.h"
#include "server/agent/gpus.h"
#include "tests/support/files.h"
#include "tests/support/scoped_variable.h"
#include "tests/support/status_matchers.h"
#include "worker/cuda/numa.h"

namespace lockstep {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

GpuInventory On(const std::string& machine, const char* visible = nullptr) {
  setenv("LOCKSTEP_HARNESS_MACHINE", machine.c_str(), 1);
  visible != nullptr ? setenv("CUDA_VISIBLE_DEVICES", visible, 1)
                     : unsetenv("CUDA_VISIBLE_DEVICES");
  GpuInventory inventory = FindGpus();
  unsetenv("LOCKSTEP_HARNESS_MACHINE");
  unsetenv("CUDA_VISIBLE_DEVICES");
  return inventory;
}

std::vector<std::string> Uuids(const GpuInventory& inventory) {
  std::vector<std::string> uuids(inventory.usable.size());
  std::ranges::transform(inventory.usable, uuids.begin(), &v1::Gpu::uuid);
  return uuids;
}

TEST(Gpus, AreDescribedAsNvmlSeesThem) {
  const GpuInventory found =
      On("gpus=3,model=NVIDIA A100-SXM4-40GB,capability=8.0,memory_mib=40960");
  ASSERT_EQ(found.usable.size(), 3);
  EXPECT_EQ(found.problem, "");
  EXPECT_EQ(found.usable[0].compute_capability(), 80);
  EXPECT_EQ(found.usable[0].memory_bytes(), int64_t{40} << 30);
  const Hardware node = GpuNode(found.usable[0], 3);
  EXPECT_EQ(node.name, "NVIDIA A100-SXM4-40GB");
  EXPECT_EQ(node.memory_bytes_per_second, 1555e9);
}

TEST(Gpus, StayInsideTheAgentsOwnVisibleDevices) {
  const std::vector<std::string> all = Uuids(On("gpus=4"));
  EXPECT_THAT(Uuids(On("gpus=4", "3, 1,3")), ElementsAre(all[3], all[1]));
  EXPECT_THAT(Uuids(On("gpus=4", (all[2].substr(0, 30) + ",0").c_str())),
              ElementsAre(all[2], all[0]));
  for (const std::string wrong : {"4", "-1", "GPU-", "MIG-1", "1x", ""}) {
    const GpuInventory found = On("gpus=4", ("2," + wrong + ",0").c_str());
    EXPECT_THAT(Uuids(found), ElementsAre(all[2]));
    EXPECT_TRUE(Mentions(found.problem, {'"' + wrong + '"', "nvidia-smi -L"}));
  }
  EXPECT_THAT(On("gpus=4", "").usable, IsEmpty());
}

TEST(Gpus, EachProblemSaysWhatToDo) {
  for (const auto& [machine, usable, cause, fix] :
       {std::tuple{"driver=none", 0, "No NVIDIA driver", "Install one"},
        {"driver=470.57.02", 0, "470.57.02", "Upgrade the driver"},
        {"capability=7.5,model=Tesla T4", 0,
         "(Tesla T4, compute capability 7.5) has no BF16", "device: cpu"},
        {"gpus=0", 0, "finds no GPU", ""},
        {"lost=1", 1, "GPU 1 does not answer", "Reset it"},
        {"mig=0", 1, "GPU 0 is split by MIG", "nvidia-smi -i 0 -mig 0"}}) {
    const GpuInventory found = On(machine);
    EXPECT_EQ(found.usable.size(), usable) << machine;
    EXPECT_TRUE(Mentions(found.problem, {cause, fix}));
  }
}

TEST(Gpus, ThatShouldWorkAreBrokenAndThoseThatAreHiddenOrOldAreNot) {
  for (const char* machine :
       {"driver=470.57.02", "gpus=1,lost=0", "gpus=1,mig=0"}) {
    EXPECT_TRUE(On(machine).broken) << machine;
    EXPECT_FALSE(On(machine, "").broken) << machine;
  }
  for (const char* machine : {"lost=1", "gpus=0", "capability=7.5"})
    EXPECT_FALSE(On(machine).broken) << machine;
  EXPECT_TRUE(On("capability=7.5,driver=470.57.02").too_old);
}

// A machine on which NVML does not start, with an H100 on its bus.
class DriverlessMachine : public testing::Test {
 protected:
  DriverlessMachine() {
    WriteOfGpu("vendor", "0x10de\n");
    WriteOfGpu("class", "0x030200\n");
    WriteOfGpu("device", "0x2330\n");
    root_.Write("proc/self/mounts", "udev /dev devtmpfs rw 0 0\n");
  }

  std::string WriteOfGpu(const std::string& name, const char* text) const {
    return root_.Write("sys/bus/pci/devices/0000:1a:00.0/" + name, text);
  }

  static bool IsBroken(const char* visible = nullptr) {
    return On("driver=none", visible).broken;
  }

  TempFolder root_;
  ScopedVariable named_{"LOCKSTEP_MACHINE_ROOT", root_.path()};
};

TEST_F(DriverlessMachine, IsBrokenUnlessItsGpusAreHidden) {
  EXPECT_TRUE(IsBroken());
  EXPECT_TRUE(IsBroken("0,1"));
  EXPECT_TRUE(IsBroken("GPU-5c"));
  for (const char* hidden : {"", "-1", "NoDevFiles"})
    EXPECT_FALSE(IsBroken(hidden)) << hidden;
}

TEST_F(DriverlessMachine, IsSoundIfItsGpuIsOldOrAGuests) {
  for (const char* turing : {"0x1eb8", "0x2184"}) {
    WriteOfGpu("device", turing);
    EXPECT_FALSE(IsBroken()) << turing;
  }
  const std::string gpu = ParentFolder(WriteOfGpu("device", "0x2330"));
  std::filesystem::create_symlink(
      ParentFolder(root_.Write("sys/bus/pci/drivers/vfio-pci/bind", "")),
      JoinPath(gpu, "driver"));
  EXPECT_FALSE(IsBroken());
}

TEST_F(DriverlessMachine, HasInAContainerOnlyTheGpusThatItWasGiven) {
  root_.Write("proc/self/mounts",
              "udev /dev devtmpfs rw 0 0\ntmpfs /dev tmpfs rw 0 0\n");
  root_.Write("dev/nvidiactl", "");
  EXPECT_FALSE(IsBroken());
  root_.Write("dev/nvidia3", "");
  EXPECT_TRUE(IsBroken());
}

std::vector<int> OwnCores() {
  cpu_set_t set;
  sched_getaffinity(0, sizeof(set), &set);
  std::vector<int> cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &set)) cores.push_back(core);
  }
  return cores;
}

TEST(Numa, AWorkerKeepsToThoseOfItsCoresThatAreNearItsGpu) {
  const std::vector<int> cores = OwnCores();
  if (cores.size() < 2) GTEST_SKIP() << "it needs two cores";
  const TempFolder sysfs;
  sysfs.Write("devices/system/node/node0/cpulist", "5000-5007\n");
  sysfs.Write("devices/system/node/node1/cpulist",
              fmt::format("{0}-{1},5008\n", cores.back(), cores.back() + 3));
  std::thread([&] {
    EXPECT_OK(BindToNumaNode(0, sysfs.path()));
    EXPECT_EQ(OwnCores(), cores);
    EXPECT_TRUE(FailsWith(BindToNumaNode(2, sysfs.path()), {"node2"}));
    EXPECT_OK(BindToNumaNode(1, sysfs.path()));
    EXPECT_THAT(OwnCores(), ElementsAre(cores.back()));
  }).join();
}

}  // namespace
}  // namespace lockstep
