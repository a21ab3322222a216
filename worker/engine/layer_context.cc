#include "worker/engine/layer_context.h"

#include <utility>

namespace lockstep {

LayerContext::LayerContext(const ModelDescription& model, Workload work,
                           const Arena& arena, WeightAccess& weights,
                           GradientAccess* gradients, Stream& stream)
    : model_(model),
      work_(std::move(work)),
      arena_(arena),
      gradients_(gradients),
      stream_(stream),
      weights_(weights, arena[arena.plan().dequantized], stream),
      fp8_(model, arena, weights_, stream) {}

void LayerContext::Begin(const MicroBatch& batch) {
  batch_ = batch;
  weights_.Forget();
  fp8_.Begin(batch.tokens.cols);
}

Tensor LayerContext::operator[](BufferId id) const {
  if (!id.present()) return {};
  const TokenBuffer::Rows rows = model_.inventory.buffers()[id.index].rows;
  return arena_[arena_.plan()[id]].Rows({0, rows.For(batch_.tokens.cols)});
}

Tensor LayerContext::Gradient(const Parameter* parameter) {
  return parameter != nullptr && parameter->storage == Storage::kTrainable
             ? gradients_->Gradient(*parameter)
             : Tensor();
}

}  // namespace lockstep
