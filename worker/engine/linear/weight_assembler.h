#pragma once

#include "kernels/device.h"
#include "worker/engine/stores/parameter_access.h"

namespace lockstep {

// Makes parameters ready for use: in the compute type, with their overlays in
// place and with LoRA's rows and columns. A dense layer's is a stack of one.
// Its methods only queue work. Ownership: borrows its arguments.
class WeightAssembler {
 public:
  // `room` holds one quantized parameter at a time.
  WeightAssembler(WeightAccess& stored, const Tensor& room, Stream& stream)
      : stored_(stored), room_(room), stream_(stream) {}

  // A block's matrix lasts only until another is asked for. Quantized experts
  // need `group_ends`, and only those that have rows are expanded.
  TensorStack Assemble(const Parameter& parameter,
                       const Tensor& group_ends = {});
  // Only LoRA's rows, which hold the adapters' A. It expands nothing.
  TensorStack AdapterRows(const Parameter& parameter);

  // As WeightAccess's.
  void EnterBlock(int block, int next);
  // For when the weights or the routing may have changed.
  void Forget() { last_assembled_ = nullptr; }

 private:
  TensorStack PlaceOf(const Parameter& parameter);
  // An absent `from` stands for zeros.
  void Copy(const TensorStack& from, const TensorStack& to);
  void PlaceOverlays(const Parameter& parameter, const TensorStack& weight,
                     Range rows);
  void Dequantize(const Parameter& parameter, const TensorStack& out,
                  const Tensor& group_ends);

  WeightAccess& stored_;
  const Tensor room_;
  Stream& stream_;
  const Parameter* last_assembled_ = nullptr;
  bool has_only_adapter_rows_ = false;  // Of `last_assembled_`.
};

}  // namespace lockstep
