#pragma once

#include <functional>

#include "worker/engine/layers/key_value_cache.h"
#include "worker/engine/linear/fp8_operands.h"
#include "worker/engine/linear/weight_assembler.h"
#include "worker/engine/micro_batch.h"

namespace lockstep {

class ActivationOffloader;
class ContextPeers;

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
  // If the plan offloads, for the passes that go backward too.
  void UseOffloader(ActivationOffloader* offloader) { offloader_ = offloader; }
  // For a workload that splits sequences.
  void UsePeers(ContextPeers* peers) { peers_ = peers; }
  void Begin(const MicroBatch& batch);
  // From here on, a layer's Forward only recomputes.
  void BeginBackward() { in_backward_ = true; }
  bool in_backward() const { return in_backward_; }

  // Within `queue`, the batch and all buffers are those of one tile of tokens.
  // Outside it, the micro-batch counts as one tile.
  void ForEachTile(const std::function<void()>& queue);
  bool in_last_tile() const { return tile_.end == whole_batch_.tokens.cols; }
  const MicroBatch& whole_batch() const { return whole_batch_; }
  // Between the micro-batch's rows of a buffer that spans tiles, and this
  // tile's. It must have a row for each token.
  Tensor TileOf(const Tensor& whole) const { return whole.Rows(tile_); }
  Tensor WholeOf(const Tensor& tile) const {
    return tile.Rows(Range{0, whole_batch_.tokens.cols}.Shifted(-tile_.begin));
  }

  const ModelDescription& model() const { return model_; }
  const Workload& work() const { return work_; }
  const Arena& arena() const { return arena_; }
  const MicroBatch& batch() const { return batch_; }
  Stream& stream() { return stream_; }
  KeyValueCache* cache() { return cache_; }
  LayerContext* teacher() { return teacher_; }
  ActivationOffloader* offloader() { return offloader_; }
  ContextPeers& peers() { return *peers_; }
  WeightAssembler& weights() { return weights_; }
  GradientAccess& gradients() { return *gradients_; }
  Fp8Operands& fp8() { return fp8_; }
  const Fp8Operands& fp8() const { return fp8_; }

  // The rows that this micro-batch, or this tile, uses.
  Tensor operator[](BufferId id) const;

  // Both are absent for null, and the gradient for a frozen parameter too.
  Tensor Weight(const Parameter* parameter) {
    return parameter != nullptr ? weights_.Assemble(*parameter).first
                                : Tensor();
  }
  Tensor Gradient(const Parameter* parameter);

 private:
  void Enter(Range tile, const MicroBatch& batch);

  const ModelDescription& model_;
  const Workload work_;
  const Arena& arena_;
  GradientAccess* gradients_;
  Stream& stream_;
  WeightAssembler weights_;
  Fp8Operands fp8_;
  KeyValueCache* cache_ = nullptr;
  LayerContext* teacher_ = nullptr;
  ContextPeers* peers_ = nullptr;
  ActivationOffloader* offloader_ = nullptr;
  MicroBatch whole_batch_;
  MicroBatch batch_;
  Range tile_;
  bool in_backward_ = false;
};

}  // namespace lockstep
