#pragma once

#include <variant>

#include "model/layers/attention.h"
#include "model/layers/experts.h"
#include "model/layers/gated_delta.h"
#include "model/layers/mlp.h"
#include "model/layers/mlp_and_experts.h"
#include "model/layers/per_layer_inputs.h"

namespace lockstep {

// A layer that adds to the residual stream, with the norms round it.
struct Branch {
  // The first reads the layer's input, and the last makes its result.
  std::vector<const LinearLayer*> linear_layers() const {
    return std::visit([](const auto& own) { return own.linear_layers(); },
                      layer);
  }
  BufferId input() const {
    return std::visit([](const auto& own) { return own.input; }, layer);
  }
  bool is_added_as_is() const {
    return !norm_after.present() && !scale && scalar == nullptr;
  }

  NormLayer norm_before;
  std::variant<AttentionLayer, GatedDeltaLayer, MlpLayer, ExpertsLayer,
               MlpAndExpertsLayer, PerLayerInputLayer>
      layer;
  NormLayer norm_after;
  std::optional<float> scale;
  const Parameter* scalar = nullptr;  // On the residual, with this added.
  BufferId result;                    // The layer's, if a norm comes after.
  BufferId residual;                  // As it enters.
  // No token's result depends on another's, so it can run in tiles.
  bool is_tokenwise = false;
  // Backward reads some values that only running all of it again would give.
  bool recomputes_in_whole = false;
};

// Branches that are fetched and recomputed together.
using TransformerBlock = std::vector<Branch>;

TransformerBlock DeclareBlock(const std::vector<ResidualBranchSpec>& branches,
                              Declarer& declarer);

// A norm over the whole of the residual stream.
NormLayer DeclareResidualNorm(const NormSpec& spec, const std::string& name,
                              const std::string& module, TokenBuffer::Cost cost,
                              Declarer& declarer);

}  // namespace lockstep
