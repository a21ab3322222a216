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
  whole_batch_ = batch;
  in_backward_ = false;
  Enter({0, batch.tokens.cols}, batch);
}

void LayerContext::ForEachTile(const std::function<void()>& queue) {
  const int64_t tokens = whole_batch_.tokens.cols;
  for (int64_t i = 0; i < CeilDiv(tokens, work_.tile_tokens); ++i) {
    const Range tile = Block(tokens, work_.tile_tokens, i);
    Enter(tile, whole_batch_.Tile(tile));
    queue();
  }
  Enter({0, tokens}, whole_batch_);
}

void LayerContext::Enter(Range tile, const MicroBatch& batch) {
  tile_ = tile;
  batch_ = batch;
  weights_.Forget();
  fp8_.Begin(batch.tokens.cols);
}

Tensor LayerContext::operator[](BufferId id) const {
  if (!id.present()) return {};
  const TokenBuffer& buffer = model_.inventory.buffers()[id.index];
  const int64_t first =
      buffer.holds_one_tile() ? 0 : buffer.rows.per_token * tile_.begin;
  return arena_[arena_.plan()[id]].Rows(
      Range{0, buffer.rows.For(tile_.size())}.Shifted(first));
}

Tensor LayerContext::Gradient(const Parameter* parameter) {
  return parameter != nullptr && parameter->storage == Storage::kTrainable
             ? gradients_->Gradient(*parameter)
             : Tensor();
}

}  // namespace lockstep
