// Gemma 4's per-layer embeddings. With x for a token's scaled embedding, and D
// for each block's share:
//   inputs = (√D · table[token] + norm(projection(x) / √width)) / √2
// Each block then adds out(gelu(gate(residual)) ∘ its D columns of those).
#pragma once

#include "model/layers/linear.h"
#include "model/layers/norm.h"

namespace lockstep {

struct PerLayerEmbedding {
  bool present() const { return table != nullptr; }
  bool Trains() const {
    return present() && (table->needs_gradient() || ProjectionTrains());
  }
  bool ProjectionTrains() const {
    return projection.weight->needs_gradient() || norm.gain->needs_gradient();
  }

  PerLayerEmbeddingSpec spec;
  const Parameter* table = nullptr;
  LinearLayer projection;
  NormLayer norm;

  BufferId embedded;  // x, in the compute type.
  // Each block's backward pass replaces its columns by their gradient.
  BufferId inputs;
  BufferId term;  // The lookup or the projection, one at a time.
};

PerLayerEmbedding DeclarePerLayerEmbedding(const EmbeddingSpec& embedding,
                                           Declarer& declarer);

struct PerLayerInputLayer {
  std::vector<const LinearLayer*> linear_layers() const {
    return {&gate, &out};
  }

  PerLayerInputSpec spec;
  LinearLayer gate;
  LinearLayer out;

  BufferId input;
  // The gate's result and then the block's inputs, as GeGLU takes them.
  BufferId hidden;
  BufferId activated;
  BufferId d_activated;
};

PerLayerInputLayer Declare(const PerLayerInputSpec& spec, Declarer& declarer);

}  // namespace lockstep
