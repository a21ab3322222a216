#pragma once

#include "kernels/tensor.h"
#include "plan/parameter_layout.h"

namespace lockstep {

// How the model reaches its parameters. It asks just before it queues each use,
// so that whoever holds them can first hold the stream until they are ready.
class WeightAccess {
 public:
  virtual ~WeightAccess() = default;
  // As ViewOf gives it. Its overlays may be out of date.
  virtual Tensor Stored(const Parameter& parameter) = 0;
  // Until the next call, no other block's matrices are used. `next` is the
  // block that will follow, or -1.
  virtual void EnterBlock(int /*block*/, int /*next*/) {}
};

// For trained parameters only.
class GradientAccess {
 public:
  virtual ~GradientAccess() = default;
  // To be added to.
  virtual Tensor Gradient(const Parameter& parameter) = 0;
  // Whether this write must replace the gradient, which holds an old one. Asked
  // once before each matmul that writes all of it.
  virtual bool IsFirstWrite(const Parameter& /*parameter*/) { return false; }
  // This pass adds no more to `parameter`, nor to any before it in the layout.
  virtual void Finished(const Parameter& /*parameter*/) {}
};

// The matrix that starts at `data`, with its padding and LoRA's rows and
// columns.
inline Tensor UnpackedViewOf(const Parameter& parameter, std::byte* data,
                             DType dtype) {
  return {data, dtype, StoredRowsOf(parameter),
          parameter.cols + parameter.lora_cols,
          StrideOf(parameter.cols, parameter.lora_cols)};
}

// The same, or if it is quantized a row of its bytes.
inline Tensor ViewOf(const Parameter& parameter, std::byte* data, DType dtype) {
  if (!parameter.is_quantized()) return UnpackedViewOf(parameter, data, dtype);
  return Tensor::Dense(data, DType::kU8, 1,
                       QuantizedPartsOf(parameter).back().scales.end);
}

}  // namespace lockstep
