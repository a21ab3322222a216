#include <dlfcn.h>
#include <nvml.h>

#include <string>

#include "tests/harness/harness_fixture.h"

namespace lockstep::harness {
namespace {

class NvmlTest : public HarnessTest {
 protected:
  ~NvmlTest() override { nvmlShutdown(); }

  static nvmlDevice_t Gpu(unsigned index) {
    nvmlDevice_t device = nullptr;
    EXPECT_EQ(nvmlDeviceGetHandleByIndex(index, &device), NVML_SUCCESS);
    return device;
  }

  static std::string Uuid(unsigned index) {
    char uuid[NVML_DEVICE_UUID_V2_BUFFER_SIZE] = {};
    EXPECT_EQ(nvmlDeviceGetUUID(Gpu(index), uuid, sizeof(uuid)), NVML_SUCCESS);
    return uuid;
  }

  // The NVML index of each device that CUDA shows.
  static std::vector<unsigned> CudaOrder() {
    int cuda_count = 0;
    unsigned count = 0;
    cudaGetDeviceCount(&cuda_count);
    nvmlDeviceGetCount(&count);
    std::vector<unsigned> order;
    for (int device = 0; device < cuda_count; ++device) {
      char bus[13];
      EXPECT_CUDA(cudaDeviceGetPCIBusId(bus, sizeof(bus), device));
      for (unsigned i = 0; i < count; ++i) {
        nvmlDevice_t gpu = nullptr;
        nvmlPciInfo_t pci;
        if (nvmlDeviceGetHandleByIndex(i, &gpu) == NVML_SUCCESS &&
            nvmlDeviceGetPciInfo(gpu, &pci) == NVML_SUCCESS &&
            pci.busId == std::string("0000") + bus) {
          order.push_back(i);
        }
      }
    }
    return order;
  }
};

TEST_F(NvmlTest, DescribesTheSameMachineAsTheRuntime) {
  StartWith("LOCKSTEP_HARNESS_MACHINE",
            "gpus=1,model=Small One,capability=8.6,memory_mib=64,driver=590.1");
  ASSERT_EQ(nvmlInit(), NVML_SUCCESS);
  cudaDeviceProp properties;
  ASSERT_CUDA(cudaGetDeviceProperties(&properties, 0));
  char text[64];
  ASSERT_EQ(nvmlDeviceGetName(Gpu(0), text, sizeof(text)), NVML_SUCCESS);
  EXPECT_STREQ(text, "Small One");
  EXPECT_STREQ(properties.name, text);
  ASSERT_EQ(nvmlSystemGetDriverVersion(text, sizeof(text)), NVML_SUCCESS);
  EXPECT_STREQ(text, "590.1");
  nvmlMemory_t memory;
  ASSERT_EQ(nvmlDeviceGetMemoryInfo(Gpu(0), &memory), NVML_SUCCESS);
  EXPECT_EQ(memory.total, 64 << 20);
  EXPECT_EQ(properties.totalGlobalMem, memory.total);
  int major = 0, minor = 0;
  ASSERT_EQ(nvmlDeviceGetCudaComputeCapability(Gpu(0), &major, &minor),
            NVML_SUCCESS);
  EXPECT_EQ(10 * major + minor, 86);
  EXPECT_EQ(std::stoi(Uuid(0).substr(4, 2), nullptr, 16),
            static_cast<uint8_t>(properties.uuid.bytes[0]));
  unsigned mode = 0;
  EXPECT_EQ(nvmlDeviceGetMigMode(Gpu(0), &mode, &mode),
            NVML_ERROR_NOT_SUPPORTED);
}

TEST_F(NvmlTest, OnlyCudaFollowsTheVisibleDevices) {
  using Order = std::vector<unsigned>;
  StartWith("LOCKSTEP_HARNESS_MACHINE", "gpus=3");
  StartWith("CUDA_VISIBLE_DEVICES", "");
  ASSERT_EQ(nvmlInit(), NVML_SUCCESS);
  const std::pair<std::string, Order> cases[] = {
      {"", {}},       {"0,1,2", {2, 1, 0}},
      {"2,7,1", {0}}, {"1,1", {}},
      {"GPU-", {}},   {Uuid(0) + "," + Uuid(2).substr(0, 12), {0, 2}}};
  for (const auto& [list, order] : cases) {
    StartWith("CUDA_VISIBLE_DEVICES", list);
    EXPECT_EQ(CudaOrder(), order) << list;
  }
  StartWith("CUDA_VISIBLE_DEVICES", "0,1");
  StartWith("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
  EXPECT_EQ(CudaOrder(), (Order{0, 1}));
}

TEST_F(NvmlTest, ReportsLostAndPartitionedGpus) {
  StartWith("LOCKSTEP_HARNESS_MACHINE", "gpus=3,lost=0,mig=1");
  ASSERT_EQ(nvmlInit(), NVML_SUCCESS);
  nvmlDevice_t device = nullptr;
  EXPECT_EQ(nvmlDeviceGetHandleByIndex(0, &device), NVML_ERROR_GPU_IS_LOST);
  for (const unsigned index : {1, 2}) {
    unsigned mode = 9;
    ASSERT_EQ(nvmlDeviceGetMigMode(Gpu(index), &mode, &mode), NVML_SUCCESS);
    EXPECT_EQ(mode, index == 1);
  }
  EXPECT_EQ(CudaOrder(), std::vector{2U});
}

TEST_F(NvmlTest, RefusesMisuse) {
  unsigned count = 0;
  EXPECT_EQ(nvmlDeviceGetCount(&count), NVML_ERROR_UNINITIALIZED);
  ASSERT_EQ(nvmlInit(), NVML_SUCCESS);
  nvmlDevice_t device = nullptr;
  EXPECT_EQ(nvmlDeviceGetHandleByIndex(2, &device),
            NVML_ERROR_INVALID_ARGUMENT);
  EXPECT_EQ(nvmlDeviceGetHandleByUUID("GPU-0", &device), NVML_ERROR_NOT_FOUND);
  char uuid[40];
  EXPECT_EQ(nvmlDeviceGetUUID(Gpu(0), uuid, sizeof(uuid)),
            NVML_ERROR_INSUFFICIENT_SIZE);
  EXPECT_EQ(nvmlDeviceGetUUID(nullptr, uuid, sizeof(uuid)),
            NVML_ERROR_INVALID_ARGUMENT);
  EXPECT_NE(dlsym(RTLD_DEFAULT, "nvmlInit_v2"), nullptr);
  EXPECT_EQ(dlsym(RTLD_DEFAULT, "nvmlInit"), nullptr);
  ASSERT_EQ(nvmlShutdown(), NVML_SUCCESS);
  StartWith("LOCKSTEP_HARNESS_MACHINE", "driver=none");
  EXPECT_EQ(nvmlInit(), NVML_ERROR_DRIVER_NOT_LOADED);
}

}  // namespace
}  // namespace lockstep::harness
