#pragma once

#include "model/layer_spec.h"
#include "model/layers/linear.h"

namespace lockstep {

struct EmbeddingLayer {
  bool Trains() const {
    return tokens->needs_gradient() ||
           (positions != nullptr && positions->needs_gradient());
  }

  EmbeddingSpec spec;
  const Parameter* tokens = nullptr;
  const Parameter* positions = nullptr;
};

EmbeddingLayer DeclareEmbedding(const EmbeddingSpec& spec, const HeadSpec& head,
                                Declarer& declarer);

LinearLayer DeclareHead(const HeadSpec& spec, const EmbeddingLayer& embedding,
                        Declarer& declarer);

}  // namespace lockstep
