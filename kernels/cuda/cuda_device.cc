#include "kernels/cuda/cuda_device.h"

#include <cstring>

#include "base/machine.h"
#include "base/units.h"
#include "kernels/cuda/cuda_graph.h"

namespace lockstep::cuda {
namespace {

std::string SpellUuid(const cudaUUID_t& uuid) {
  std::string text = "GPU";
  for (int i = 0; i < 16; ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    text += fmt::format("{:02x}", static_cast<uint8_t>(uuid.bytes[i]));
  }
  return text;
}

absl::Status SelectGpu(int ordinal) {
  const cudaError_t error = cudaSetDevice(ordinal);
  if (error == cudaErrorInsufficientDriver || error == cudaErrorStubLibrary) {
    return WithBlame(
        Blame::kNode,
        Error(absl::StatusCode::kInternal,
              "The NVIDIA driver's libcuda.so.1 is missing, or too old for "
              "CUDA {}. Install a driver for which `nvidia-smi` shows that "
              "version or a later one, or put its libraries in "
              "LD_LIBRARY_PATH.",
              CUDART_VERSION / 1000));
  }
  if (error == cudaErrorSystemNotReady) {
    return absl::UnavailableError(
        "CUDA is not ready (error 802). A machine with NVSwitch needs NVIDIA's "
        "Fabric Manager running: see `systemctl status nvidia-fabricmanager`.");
  }
  return StatusOf(error, "Starting CUDA");
}

}  // namespace

absl::StatusOr<std::unique_ptr<CudaDevice>> CudaDevice::Open(int ordinal) {
  RETURN_IF_ERROR(SelectGpu(ordinal));
  cudaDeviceProp properties{};
  RETURN_IF_ERROR(StatusOf(cudaGetDeviceProperties(&properties, ordinal),
                           "Reading properties"));
  std::unique_ptr<CudaDevice> device(new CudaDevice);
  device->ordinal_ = ordinal;
  device->architecture_ = 10 * properties.major + properties.minor;
  device->total_bytes_ = static_cast<int64_t>(properties.totalGlobalMem);
  device->model_ = properties.name;
  device->uuid_ = SpellUuid(properties.uuid);
  device->description_ =
      fmt::format("{}, sm_{}{}, {}", properties.name, properties.major,
                  properties.minor, FormatBytes(device->total_bytes_));
  DeviceState& state = device->state_;
  state.multiprocessors = properties.multiProcessorCount;
  // NCCL runs a block on each. NVLS takes 16 of an H100's 132 by default.
  device->SetCollectiveMultiprocessors(std::min(16, state.multiprocessors / 8));
  state.max_shared_bytes = static_cast<int>(properties.sharedMemPerBlockOptin);
  ASSIGN_OR_RETURN(state.matmul, MatMulEngine::Create());
  state.attention = CreateBuiltinAttention();
  device->zeroing_ =
      std::make_unique<CudaStream>(state, StreamRole::kTransfer, Memory());
  RETURN_IF_ERROR(state.health.status());
  return device;
}

// The engine may hold memory, which is tracked in the state beside it.
CudaDevice::~CudaDevice() { state_.attention.reset(); }

absl::StatusOr<int64_t> CudaDevice::FreeBytes() const {
  size_t free = 0;
  size_t total = 0;
  RETURN_IF_ERROR(StatusOf(cudaMemGetInfo(&free, &total), "Measuring memory"));
  return static_cast<int64_t>(free);
}

absl::StatusOr<Memory> CudaDevice::Allocate(int64_t bytes) {
  bytes = std::max<int64_t>(bytes, 1);
  void* data = nullptr;
  const cudaError_t error = cudaMalloc(&data, bytes);
  if (error == cudaErrorMemoryAllocation) {
    cudaGetLastError();  // This one does not stick.
    return Error(absl::StatusCode::kResourceExhausted,
                 "{} of GPU memory is needed, but {} has {} free of {}. Stop "
                 "what else `nvidia-smi` shows on it, or lower "
                 "training.micro_batch_size.",
                 FormatBytes(bytes), uuid_,
                 FormatBytes(FreeBytes().value_or(0)),
                 FormatBytes(total_bytes_));
  }
  RETURN_IF_ERROR(StatusOf(error, "Allocating memory"));
  Memory memory = Track(data, bytes, cudaFree);
  health().Update(cudaMemsetAsync(data, 0, bytes, zeroing_->native()),
                  "Zeroing memory");
  RETURN_IF_ERROR(zeroing_->Synchronize());
  return memory;
}

absl::StatusOr<Memory> CudaDevice::AllocateStaging(int64_t bytes) {
  bytes = std::max<int64_t>(bytes, 1);
  // Pinned pages cannot be reclaimed, so the kernel would kill some process.
  constexpr int64_t kLeastCheckedBytes = 256 << 20;
  if (bytes >= kLeastCheckedBytes && bytes > AvailableMemoryBytes())
    return WithBlame(
        Blame::kNobody,
        FailedPrecondition(
            "{} of pinned host memory is needed, but the node has {} "
            "available. Stop what else uses its memory, or lower "
            "data.sequence_length.",
            FormatBytes(bytes), FormatBytes(AvailableMemoryBytes())));
  void* data = nullptr;
  const cudaError_t error = cudaHostAlloc(&data, bytes, cudaHostAllocDefault);
  if (error == cudaErrorMemoryAllocation) cudaGetLastError();
  RETURN_IF_ERROR(
      StatusOf(error, fmt::format("Pinning {}", FormatBytes(bytes))));
  std::memset(data, 0, bytes);
  return Track(data, bytes, cudaFreeHost);
}

Memory CudaDevice::Track(void* data, int64_t bytes,
                         cudaError_t (*release)(void*)) {
  auto* first = static_cast<std::byte*>(data);
  state_.allocations[first] = bytes;
  return {first, [this, release](std::byte* block) {
            state_.allocations.erase(block);
            release(block);
          }};
}

std::unique_ptr<Stream> CudaDevice::CreateStream(StreamRole role) {
  absl::StatusOr<Memory> scratch =
      role == StreamRole::kTransfer ? Memory() : Allocate(kScratchBytes);
  health().Update(scratch.status());
  return std::make_unique<CudaStream>(state_, role,
                                      std::move(scratch).value_or(Memory()));
}

std::unique_ptr<Event> CudaDevice::CreateEvent() {
  return std::make_unique<CudaEvent>(state_, /*timed=*/false);
}

std::unique_ptr<Event> CudaDevice::CreateTimedEvent() {
  return std::make_unique<CudaEvent>(state_, /*timed=*/true);
}

std::unique_ptr<Graph> CudaDevice::Capture(
    Stream& main, Stream& side, const std::function<void()>& queue_work) {
  return CaptureGraph(state_, ++captures_, static_cast<CudaStream&>(main),
                      static_cast<CudaStream&>(side), queue_work);
}

}  // namespace lockstep::cuda
