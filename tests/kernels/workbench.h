// Runs one scenario on a back end and on the reference, and compares all the
// memory that it touched: outputs, inputs, and the gaps between rows.
#pragma once

#include <cstring>
#include <functional>
#include <memory>
#include <vector>

#include "base/random.h"
#include "kernels/device.h"

namespace lockstep {

class Workbench {
 public:
  Workbench(Device& device, uint64_t seed);

  Random& random() { return random_; }

  // Normal values. Rows are not dense, nor aligned, and gaps hold NaN.
  Tensor Normal(DType dtype, int64_t rows, int64_t cols, double deviation = 1,
                double mean = 0);
  // NaN throughout, so that an element that is not written shows.
  Tensor Output(DType dtype, int64_t rows, int64_t cols);
  // Left out of the comparison.
  Tensor Workspace(int64_t rows, int64_t cols);
  Tensor Values(DType dtype, int64_t rows, const std::vector<double>& values);

  // A struct of 8-byte fields on the device.
  template <typename T>
  T* Scalars(const T& value) {
    std::vector<std::byte> bytes(sizeof(T));
    std::memcpy(bytes.data(), &value, sizeof(T));
    return Place(Tensor::Dense(nullptr, DType::kF64, 1, sizeof(T) / 8), bytes,
                 Comparison::kEachAlone)
        .template As<T>();
  }

  void Run(const Op& op) { stream_->Run(op); }

  // Besides one rounding of its own, an element may be off by this share of its
  // tensor's largest. The default allows for sums in FP32.
  void AllowNoise(double share) { noise_ = share; }

  // Fails the test where the two differ by more than is allowed.
  void ExpectCloseTo(Workbench& reference);
  void ExpectSameBitsAs(Workbench& other);

 private:
  enum class Comparison : uint8_t { kAsTensor, kEachAlone, kNone };
  struct Buffer {
    Memory memory;
    Tensor tensor;
    int64_t bytes;
    Comparison comparison;
  };

  Tensor Fill(DType dtype, int64_t rows, int64_t cols, Comparison comparison,
              const std::function<double()>& next);
  Tensor Place(Tensor shape, const std::vector<std::byte>& bytes,
               Comparison comparison);
  std::vector<std::byte> Download(const Buffer& buffer);

  Device& device_;
  Random random_;
  double noise_ = 2e-6;
  std::vector<Buffer> buffers_;
  std::unique_ptr<Stream> stream_;
};

// The relative gap between neighbouring values of a type.
double Epsilon(DType dtype);

}  // namespace lockstep
