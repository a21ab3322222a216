#pragma once

#include "kernels/cuda/cuda_device.h"
#include "tests/harness/harness.h"
#include "tests/support/scoped_variable.h"
#include "tests/support/status_matchers.h"

namespace lockstep {

// The production device, on a harness that has started afresh.
inline std::unique_ptr<cuda::CudaDevice> EmulatedGpu(uint64_t seed = 1,
                                                     int ordinal = 0) {
  harness::Reset();
  harness::SetSeed(seed);
  return ValueOf(cuda::CudaDevice::Open(ordinal));
}

// The same on a machine of this description: see harness.h.
inline std::unique_ptr<cuda::CudaDevice> EmulatedGpuOf(
    const std::string& machine, uint64_t seed = 1) {
  const ScopedVariable described("LOCKSTEP_HARNESS_MACHINE", machine);
  return EmulatedGpu(seed);
}

// An H100 that uses the Hopper attention engine.
inline std::unique_ptr<cuda::CudaDevice> EmulatedHopper(
    uint64_t seed = 1, const std::string& machine = "") {
  auto gpu = EmulatedGpuOf(machine, seed);
  gpu->UseAttention(ValueOf(cuda::HopperAttention().create(*gpu, {})));
  return gpu;
}

// Zeroed tensors on a device, and a stream to use them on.
class GpuTensors {
 public:
  explicit GpuTensors(Device& device)
      : device_(device), stream_(device.CreateStream(StreamRole::kCompute)) {}

  Stream& stream() { return *stream_; }

  Tensor New(DType dtype, int64_t rows, int64_t cols) {
    memory_.push_back(ValueOf(device_.Allocate(rows * cols * SizeOf(dtype))));
    return Tensor::Dense(memory_.back().get(), dtype, rows, cols);
  }

  // These two take a dense tensor.
  template <typename Function>
  Tensor Fill(const Tensor& tensor, const Function& value_at) {
    std::vector<std::byte> bytes(tensor.bytes());
    for (int64_t i = 0; i < tensor.size(); ++i) {
      StoreElement(bytes.data(), tensor.dtype, i,
                   static_cast<double>(value_at(i)));
    }
    stream_->Copy(bytes.data(), tensor.data, tensor.bytes());
    EXPECT_OK(stream_->Synchronize());
    return tensor;
  }

  std::vector<double> Read(const Tensor& tensor) {
    std::vector<std::byte> bytes(tensor.bytes());
    stream_->Copy(tensor.data, bytes.data(), tensor.bytes());
    EXPECT_OK(stream_->Synchronize());
    std::vector<double> values(tensor.size());
    ConvertElements(bytes.data(), tensor.dtype, values.data(), DType::kF64,
                    tensor.size());
    return values;
  }

  template <typename T>
  T* Scalars(const T& value) {
    T* on_device = New(DType::kF64, 1, sizeof(T) / 8).template As<T>();
    stream_->Copy(&value, on_device, sizeof(T));
    EXPECT_OK(stream_->Synchronize());
    return on_device;
  }

 private:
  Device& device_;
  std::vector<Memory> memory_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace lockstep
