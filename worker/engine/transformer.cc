#include "worker/engine/transformer.h"

#include "worker/engine/layers/attention.h"
#include "worker/engine/layers/embedding.h"
#include "worker/engine/layers/mlp.h"
#include "worker/engine/layers/norm.h"
#include "worker/engine/layers/rope_table.h"

namespace lockstep {
namespace {

// Each norm first adds the branch before it to the residual stream.
NormForward AddBranch(const Pass& pass, BufferId stream, BufferId sum,
                      BufferId normed) {
  return {.x = pass[stream],
          .addend = pass[pass.model().branch],
          .sum = pass[sum],
          .out = pass[normed]};
}

// When it is recomputed, its input is already summed, and its output not
// needed.
void ForwardBlock(Pass& pass, int index, bool recomputed) {
  const ModelDescription& model = pass.model();
  const TransformerBlock& block = model.blocks[index];
  Forward(block.attention_norm, pass,
          recomputed || index == 0
              ? NormForward{.x = pass[block.input],
                            .out = pass[block.attention.input]}
              : AddBranch(pass, model.blocks[index - 1].middle, block.input,
                          block.attention.input));
  Forward(block.attention, pass, pass[model.branch]);
  Forward(block.mlp_norm, pass,
          AddBranch(pass, block.input, block.middle, block.mlp.input));
  Forward(block.mlp, pass, recomputed ? Tensor() : pass[model.branch]);
}

// Adds the gradient through the norm to d_residual, and rounds that to
// d_branch.
void BackwardResidualNorm(const NormLayer& layer, Pass& pass, BufferId sum) {
  const ModelDescription& model = pass.model();
  Backward(layer, pass,
           {.x = pass[sum],
            .d_out = pass[model.d_normed],
            .d_residual = pass[model.d_residual],
            .d_x = pass[model.d_branch]});
}

void BackwardBlock(Pass& pass, int index) {
  const ModelDescription& model = pass.model();
  const TransformerBlock& block = model.blocks[index];
  Backward(block.mlp, pass, pass[model.d_branch], pass[model.d_normed]);
  BackwardResidualNorm(block.mlp_norm, pass, block.middle);
  Backward(block.attention, pass, pass[model.d_branch], pass[model.d_normed]);
  BackwardResidualNorm(block.attention_norm, pass, block.input);
}

}  // namespace

absl::Status PrepareTransformer(Pass& pass) {
  if (!pass.shape().has_rope()) return absl::OkStatus();
  return UploadRopeTable(pass.shape().rope(),
                         pass.arena()[pass.arena().plan().rope_table],
                         pass.stream());
}

void ForwardTransformer(Pass& pass, const MicroBatch& batch) {
  const ModelDescription& model = pass.model();
  const int layers = model.shape.layers();
  pass.Begin(batch);
  pass.stream().BeginPhase("forward");
  ForwardEmbeddings(pass, pass[model.blocks.front().input]);
  for (int i = 0; i < layers; ++i) {
    pass.EnterBlock(i, i + 1 < layers ? i + 1 : -1);
    ForwardBlock(pass, i, /*recomputed=*/false);
  }
  Forward(model.final_norm, pass,
          AddBranch(pass, model.blocks.back().middle, model.final_input,
                    model.final_normed));
}

void BackwardTransformer(Pass& pass) {
  const ModelDescription& model = pass.model();
  const int last = model.shape.layers() - 1;
  pass.stream().BeginPhase("backward");
  pass.stream().Run(Zero{pass[model.d_residual]});
  BackwardResidualNorm(model.final_norm, pass, model.final_input);
  for (int i = last; i >= model.first_backward_block; --i) {
    pass.EnterBlock(i, i > model.first_backward_block ? i - 1 : -1);
    // The last block's activations are still in the shared buffers.
    if (pass.work().recompute && i < last)
      ForwardBlock(pass, i, /*recomputed=*/true);
    BackwardBlock(pass, i);
  }
  if (model.TrainsEmbeddings())
    BackwardEmbeddings(pass, pass[model.d_residual]);
}

}  // namespace lockstep
