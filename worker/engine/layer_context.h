#pragma once

#include "worker/engine/layers/key_value_cache.h"
#include "worker/engine/linear/fp8_operands.h"
#include "worker/engine/linear/weight_assembler.h"
#include "worker/engine/micro_batch.h"

namespace lockstep {

// What layers work with while a micro-batch goes through them. Its methods only
// queue work. Ownership: borrows all but the workload.
class LayerContext {
 public:
  LayerContext(const ModelDescription& model, Workload work, const Arena& arena,
               WeightAccess& weights, GradientAccess* gradients,
               Stream& stream);

  // For decoding. Without one, a micro-batch holds whole sequences.
  void UseCache(KeyValueCache* cache) { cache_ = cache; }
  // For an objective that needs one.
  void UseTeacher(LayerContext* teacher) { teacher_ = teacher; }
  void Begin(const MicroBatch& batch);

  const ModelDescription& model() const { return model_; }
  const Workload& work() const { return work_; }
  const Arena& arena() const { return arena_; }
  const MicroBatch& batch() const { return batch_; }
  Stream& stream() { return stream_; }
  KeyValueCache* cache() { return cache_; }
  LayerContext* teacher() { return teacher_; }
  WeightAssembler& weights() { return weights_; }
  GradientAccess& gradients() { return *gradients_; }
  Fp8Operands& fp8() { return fp8_; }
  const Fp8Operands& fp8() const { return fp8_; }

  // The rows that this micro-batch uses.
  Tensor operator[](BufferId id) const;

  // Both are absent for null, and the gradient for a frozen parameter too.
  Tensor Weight(const Parameter* parameter) {
    return parameter != nullptr ? weights_.Assemble(*parameter).first
                                : Tensor();
  }
  Tensor Gradient(const Parameter* parameter);

 private:
  const ModelDescription& model_;
  const Workload work_;
  const Arena& arena_;
  GradientAccess* gradients_;
  Stream& stream_;
  WeightAssembler weights_;
  Fp8Operands fp8_;
  KeyValueCache* cache_ = nullptr;
  LayerContext* teacher_ = nullptr;
  MicroBatch batch_;
};

}  // namespace lockstep
