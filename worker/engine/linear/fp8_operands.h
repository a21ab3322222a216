#pragma once

#include <set>
#include <vector>

#include "worker/engine/arena.h"
#include "worker/engine/linear/weight_assembler.h"

namespace lockstep {

// The linear layers' x, W and dy in FP8: where they lie, their scales, and
// which are up to date. Its methods only queue work.
// Ownership: borrows its arguments.
class Fp8Operands {
 public:
  Fp8Operands(const ModelDescription& model, const Arena& arena,
              WeightAssembler& weights, Stream& stream)
      : model_(model), arena_(arena), weights_(weights), stream_(stream) {}

  // From here on, the layers that can do so run in FP8 with these scalings.
  // With null, they run in the compute type. Call it whenever the weights or
  // scales have changed.
  void Use(Fp8Scaling* scalings);
  // For each micro-batch.
  void Begin(int64_t tokens);

  bool AppliesTo(const LinearLayer& layer) const {
    return scalings_ != nullptr && layer.fp8_index >= 0;
  }

  // Where x or dy goes. All layers share that room, except for the transposed x
  // that a weight's gradient needs.
  Fp8Output PlaceOf(const LinearLayer& layer, Fp8Operand operand) const;
  // The same, for an op that writes it there as it makes it. The next Convert
  // of it then has nothing to do.
  Fp8Output PlaceForProducer(const LinearLayer& layer, Fp8Operand operand);
  void Convert(const LinearLayer& layer, Fp8Operand operand,
               const Tensor& values);

  // `op` with the operands of x·Wᵀ or of dy·W, without adapters; and with those
  // of dyᵀ·x.
  MatMul TimesWeight(const LinearLayer& layer, Fp8Operand operand, MatMul op);
  MatMul WeightGradient(const LinearLayer& layer, MatMul op) const;

 private:
  Fp8Scaling* ScalingOf(const LinearLayer& layer, Fp8Operand operand) const {
    return scalings_ +
           (layer.fp8_index * kFp8Operands + static_cast<int>(operand));
  }
  // It lasts as the assembler's matrices do.
  Tensor Weight(const LinearLayer& layer, bool transposed);

  const ModelDescription& model_;
  const Arena& arena_;
  WeightAssembler& weights_;
  Stream& stream_;
  int64_t tokens_ = 0;
  Fp8Scaling* scalings_ = nullptr;
  std::set<const Fp8Scaling*> written_by_producer_;
  std::vector<bool> has_weight_;  // By fp8_index.
};

}  // namespace lockstep
