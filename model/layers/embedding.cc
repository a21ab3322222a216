#include "model/layers/embedding.h"

namespace lockstep {

EmbeddingLayer DeclareEmbedding(const EmbeddingSpec& spec, const HeadSpec& head,
                                Declarer& declarer) {
  Inventory& inventory = declarer.inventory();
  Initializer initializer = declarer.Normal();
  initializer.zero_row = spec.padding_token;
  EmbeddingLayer layer{.spec = spec};
  layer.tokens = inventory.Add(
      {.name = "tokens.weight",
       .role = ParameterRole::kTable,
       .cols = declarer.width(),
       .has_row_for_each_token = true,
       .is_multiplied = head.is_tied,
       .initializer = initializer},
      {{declarer.Theirs(declarer.names().tokens), spec.vocab_size}});
  if (spec.per_layer.width > 0)
    layer.per_layer = DeclarePerLayerEmbedding(spec, declarer);
  if (spec.learned_positions == 0) return layer;
  inventory.NextStage();
  layer.positions = inventory.Add(
      {.name = "positions.weight",
       .role = ParameterRole::kTable,
       .cols = declarer.width(),
       .initializer = declarer.Normal()},
      {{declarer.Theirs(declarer.names().positions), spec.learned_positions}});
  return layer;
}

LinearLayer DeclareHead(const HeadSpec& spec, const EmbeddingLayer& embedding,
                        Declarer& declarer) {
  if (spec.is_tied) return {.weight = embedding.tokens};
  declarer.inventory().NextStage();
  return {.weight = declarer.inventory().Add(
              {.name = "head.weight",
               .cols = declarer.width(),
               .has_row_for_each_token = true,
               .is_multiplied = true,
               .initializer = declarer.Normal()},
              {{"lm_head", embedding.spec.vocab_size}})};
}

}  // namespace lockstep
