#pragma once

#include <cstdint>
#include <functional>

#include "worker/engine/layer_context.h"

namespace lockstep {

// The head and its cross-entropy on a micro-batch's trained rows, after
// ForwardTransformer. It takes a chunk of rows at a time, so that all their
// logits never exist together. Ownership: borrows the context.
class Classifier {
 public:
  // Queues another loss on a chunk's logits. Before a backward pass, it must
  // replace them with their gradient.
  using ChunkLoss = std::function<void(Range chunk, const Tensor& logits)>;

  explicit Classifier(LayerContext& context,
                      int64_t most_chunk_rows = INT64_MAX);

  int64_t chunk_rows() const { return logits_.rows; }
  const Tensor& targets() const { return targets_; }

  // Each row's, after either of the next two.
  const Tensor& losses() const { return losses_; }

  // The tensors that a `loss` comes with are for all the rows.
  void Score(const CrossEntropy& loss = {});
  // Scores, and takes the gradient that `loss` asks for as far as
  // BackwardTransformer needs it.
  void Backward(const CrossEntropy& loss);

  // The same two, with another loss in place of the cross-entropy.
  void ScoreWith(const ChunkLoss& loss);
  void BackwardWith(const ChunkLoss& loss);
  // Of at most chunk_rows() rows. They last until the next call.
  Tensor Logits(Range chunk);

 private:
  int64_t chunks() const { return CeilDiv(input_.rows, logits_.rows); }
  void Classify(CrossEntropy loss, Range chunk, const Tensor& logits);

  LayerContext& context_;
  Tensor input_;
  Tensor targets_;
  Tensor logits_;
  Tensor losses_;
  bool holds_all_logits_ = false;
};

}  // namespace lockstep
