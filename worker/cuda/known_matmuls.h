// Operands on the device whose product is known without computing it, so that a
// matmul of any size can be checked.
#pragma once

#include <functional>
#include <initializer_list>
#include <vector>

#include "kernels/cuda/matmul/known_values.h"
#include "kernels/cuda/trial_bench.h"

namespace lockstep {

// Points `tensor` into what `allocate` returns for so many elements, with its
// stride and alignment as they were. One that is absent stays so.
using AllocateElements =
    std::function<absl::StatusOr<Tensor>(DType dtype, int64_t count)>;
absl::Status PlaceTensor(Tensor& tensor, const AllocateElements& allocate);

// Each `seed` gives other values. An op's scale must be 1 or kScale, and so
// must the product of its FP8 scales. Ownership: borrows the device and the
// bench, and owns what it allocates.
class KnownMatMuls {
 public:
  // A power of two, so that it rounds nothing.
  static constexpr float kScale = 0.5F;

  KnownMatMuls(cuda::CudaDevice& device, cuda::TrialBench& bench)
      : device_(device), bench_(bench) {}

  // NaN throughout, so that a stray read shows, and an element that is not
  // written.
  absl::StatusOr<Tensor> Allocate(DType dtype, int64_t count);
  absl::Status Place(std::initializer_list<Tensor*> tensors);

  template <typename T>
  absl::StatusOr<T*> Upload(const T& value) {
    ASSIGN_OR_RETURN(const Tensor memory, Allocate(DType::kU8, sizeof(T)));
    bench_.stream().Copy(&value, memory.data, sizeof(T));
    RETURN_IF_ERROR(bench_.stream().Synchronize());
    return memory.As<T>();
  }

  absl::Status WriteInputs(const MatMul& op, uint32_t seed = 0);
  // Fills the outputs that the op also reads.
  absl::Status WritePriorOutputs(const MatMul& op, uint32_t seed = 0);
  // Writes the result of an op that has no epilogue.
  absl::Status WriteSums(const MatMul& op, uint32_t seed = 0);

  // Exactly, unless they have an epilogue. Errors: DATA_LOSS, naming an
  // element.
  absl::Status CompareOutputs(const MatMul& got, const MatMul& want);

 private:
  absl::Status Write(const Tensor& out, cuda::KnownVector rows,
                     cuda::KnownVector cols, bool transposed = false);

  cuda::CudaDevice& device_;
  cuda::TrialBench& bench_;
  std::vector<Memory> memory_;
  cuda::Difference* difference_ = nullptr;  // On the device.
};

}  // namespace lockstep
