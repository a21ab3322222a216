// The one description of a model: each layer's settings, its parameters, and
// the activations that it needs. The plan, the engine, checkpoints and exports
// all read it. layers/ has what each kind of layer declares.
#pragma once

#include <memory>
#include <vector>

#include "model/layers/branch.h"
#include "model/layers/embedding.h"

namespace lockstep {

struct ModelDescription {
  // `spec` must be resolved. By default everything trains.
  explicit ModelDescription(const v1::ModelShape& model_shape,
                            const v1::ModelSpec& spec = {});
  explicit ModelDescription(const v1::ResolvedJob& job);
  // For a model that only runs.
  static ModelDescription Frozen(
      const v1::ModelShape& shape,
      v1::ModelSpec::Quantize quantize = v1::ModelSpec::QUANTIZE_NONE);
  // The same, with the adapters of `spec` applied and not merged.
  static ModelDescription FrozenWithAdapters(const v1::ModelShape& shape,
                                             const v1::ModelSpec& spec);

  const std::deque<Parameter>& parameters() const {
    return inventory.parameters();
  }
  int block_count() const { return static_cast<int>(blocks.size()); }
  // The model's own, as transformers counts them.
  int64_t ParameterCount() const;
  int64_t TrainedParameterCount() const;
  // In the order of their fp8_index.
  std::vector<const LinearLayer*> Fp8Layers() const;

  v1::ModelShape shape;
  Architecture architecture;
  Inventory inventory;
  // The frozen model that this one learns from, if its job has one.
  std::shared_ptr<const ModelDescription> teacher;

  EmbeddingLayer embedding;
  std::vector<TransformerBlock> blocks;
  NormLayer final_norm;
  LinearLayer head;
  RoutingTally routing;
  // Backward stops here, since nothing before it trains.
  int first_backward_block = 0;

  BufferId branch;  // What a layer adds to an FP32 residual stream.
  BufferId final_input;
  BufferId final_normed;
  BufferId d_residual;  // Of an FP32 residual stream.
  BufferId d_branch;    // The residual's gradient, in the compute type.
  BufferId d_result;    // Of a layer whose result is normed or scaled.
  BufferId d_normed;
  // One linear layer's input or output gradient in FP8.
  BufferId fp8_operand;
  BufferId fp8_transposed_gradient;
};

}  // namespace lockstep
