#pragma once

#include <memory>
#include <vector>

#include "kernels/device.h"
#include "tests/support/status_matchers.h"

namespace lockstep {

// Zeroed tensors on a device, and a stream to use them on.
class DeviceTensors {
 public:
  explicit DeviceTensors(Device& device)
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
