// The runtime's kernel loading, attributes and launch limits.

#include <utility>

#include "tests/harness/process_state.h"
#include "tests/harness/simt.h"
#include "tests/harness/simt_block.h"
#include "tests/harness/streams.h"

namespace lockstep::harness {
namespace {

constexpr int kDefaultSharedBytes = 48 << 10;

cudaError_t LoadKernel(const void* kernel) {
  ProcessState& state = State();
  if (kernel == nullptr) {
    return Refuse(cudaErrorInvalidDeviceFunction, "a null kernel");
  }
  if (state.machine.major < 8) {
    return Refuse(cudaErrorNoKernelImageForDevice, "kernels need sm_80");
  }
  const std::pair key(this_thread.device, kernel);
  if (!state.kernel_shared_bytes.contains(key) && !state.eager_loading &&
      state.collective_token.use_count() > 1) {
    return Refuse(cudaErrorNotPermitted,
                  "loading " + KernelName(kernel) +
                      " while a collective is queued can deadlock. Load it "
                      "earlier, or set CUDA_MODULE_LOADING=EAGER");
  }
  state.kernel_shared_bytes.emplace(key, kDefaultSharedBytes);
  return cudaSuccess;
}

int& SharedBytesAllowed(const void* kernel) {
  return State().kernel_shared_bytes.at({this_thread.device, kernel});
}

bool Within(dim3 shape, dim3 limit) {
  return shape.x >= 1 && shape.y >= 1 && shape.z >= 1 && shape.x <= limit.x &&
         shape.y <= limit.y && shape.z <= limit.z;
}

cudaError_t CheckLaunch(const cudaLaunchConfig_t& config, const void* kernel) {
  const dim3 grid = config.gridDim;
  const dim3 block = config.blockDim;
  if (!Within(grid, {INT32_MAX, 65535, 65535}) ||
      !Within(block, {1024, 1024, 64}) ||
      block.x * block.y * block.z > kMaxBlockThreads) {
    return Refuse(
        cudaErrorInvalidConfiguration,
        KernelName(kernel) +
            Printed(" has grid (%u, %u, %u) and block (%u, %u, %u)", grid.x,
                    grid.y, grid.z, block.x, block.y, block.z));
  }
  const size_t allowed = SharedBytesAllowed(kernel);
  if (config.dynamicSmemBytes > allowed) {
    return Refuse(cudaErrorInvalidValue,
                  KernelName(kernel) +
                      Printed(" asks for %zu bytes of shared memory but is "
                              "allowed %zu",
                              config.dynamicSmemBytes, allowed));
  }
  if (config.numAttrs != 0) {
    return Refuse(cudaErrorNotSupported, "launch attributes are not emulated");
  }
  return cudaSuccess;
}

}  // namespace

cudaError_t QueueKernel(const cudaLaunchConfig_t* config, const void* kernel,
                        std::function<void()> thread_body) {
  const auto queue = [&] {
    if (config == nullptr) return Refuse(cudaErrorInvalidValue, "no config");
    StreamFacts stream;
    HARNESS_TRY(InspectStream(config->stream, stream));
    if (stream.device != this_thread.device) {
      return Refuse(cudaErrorInvalidResourceHandle,
                    "the stream is not on this thread's current device");
    }
    HARNESS_TRY(LoadKernel(kernel));
    HARNESS_TRY(CheckLaunch(*config, kernel));
    ++State().calls.kernel_launches;
    Grid grid{.kernel = kernel,
              .thread_body = std::move(thread_body),
              .blocks = config->gridDim,
              .threads = config->blockDim,
              .shared_bytes = config->dynamicSmemBytes,
              .device = stream.device,
              .edge_blocks = State().edge_blocks};
    return Submit(config->stream,
                  [shared = std::make_shared<const Grid>(std::move(grid))] {
                    return [shared] {
                      if (!State().hung) RunGrid(*shared);
                      return State().hung ? Progress::kBlocked
                                          : Progress::kDone;
                    };
                  });
  };
  return RuntimeCall(queue, "cudaLaunchKernelEx");
}

extern "C" {

cudaError_t cudaFuncSetAttribute(const void* func, cudaFuncAttribute attr,
                                 int value) {
  return RuntimeCall([&] {
    HARNESS_TRY(LoadKernel(func));
    if (attr == cudaFuncAttributePreferredSharedMemoryCarveout && value >= -1 &&
        value <= 100) {
      return cudaSuccess;  // Only a hint.
    }
    const int most = State().machine.MaxSharedBytes();
    if (attr != cudaFuncAttributeMaxDynamicSharedMemorySize || value < 0 ||
        value > most) {
      return Refuse(cudaErrorInvalidValue,
                    Printed("attribute %d cannot be %d; a block has at most %d "
                            "bytes of shared memory",
                            attr, value, most));
    }
    SharedBytesAllowed(func) = value;
    return cudaSuccess;
  });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attr, const void* func) {
  return RuntimeCall([&] {
    HARNESS_TRY(LoadKernel(func));
    *attr = {};
    attr->maxThreadsPerBlock = kMaxBlockThreads;
    attr->maxDynamicSharedSizeBytes = SharedBytesAllowed(func);
    attr->binaryVersion = attr->ptxVersion =
        10 * State().machine.major + State().machine.minor;
    return cudaSuccess;
  });
}

}  // extern "C"

}  // namespace lockstep::harness
