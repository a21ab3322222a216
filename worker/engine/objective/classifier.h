#pragma once

#include "worker/engine/layer_context.h"

namespace lockstep {

// The head and its cross-entropy on a micro-batch's trained rows, after
// ForwardTransformer. It takes a chunk of rows at a time, so that all their
// logits never exist together. Ownership: borrows the context.
class Classifier {
 public:
  explicit Classifier(LayerContext& context);

  // Each row's, after either of the next two.
  const Tensor& losses() const { return losses_; }

  // The tensors that a `loss` comes with are for all the rows.
  void Score(const CrossEntropy& loss = {});
  // Scores, and takes the gradient that `loss` asks for as far as
  // BackwardTransformer needs it.
  void Backward(const CrossEntropy& loss);

 private:
  int64_t chunks() const { return CeilDiv(input_.rows, logits_.rows); }
  // Returns what `loss` has left of the chunk's logits.
  Tensor Classify(Range chunk, CrossEntropy loss);

  LayerContext& context_;
  Tensor input_;
  Tensor targets_;
  Tensor logits_;
  Tensor losses_;
  bool holds_all_logits_ = false;
};

}  // namespace lockstep
