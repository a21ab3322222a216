#pragma once

#include "model/layer_spec.h"
#include "model/layers/linear.h"
#include "model/layers/per_layer_inputs.h"

namespace lockstep {

struct EmbeddingLayer {
  bool Trains() const { return TablesTrain() || per_layer.Trains(); }
  // Those whose rows start the residual stream.
  bool TablesTrain() const {
    return tokens->needs_gradient() ||
           (positions != nullptr && positions->needs_gradient());
  }

  EmbeddingSpec spec;
  const Parameter* tokens = nullptr;
  const Parameter* positions = nullptr;
  PerLayerEmbedding per_layer;
};

EmbeddingLayer DeclareEmbedding(const EmbeddingSpec& spec, const HeadSpec& head,
                                Declarer& declarer);

LinearLayer DeclareHead(const HeadSpec& spec, const EmbeddingLayer& embedding,
                        Declarer& declarer);

}  // namespace lockstep
