#include "worker/engine/transformer.h"

#include "worker/engine/layers/attention.h"
#include "worker/engine/layers/embedding.h"
#include "worker/engine/layers/mlp.h"
#include "worker/engine/layers/norm.h"
#include "worker/engine/layers/rope_table.h"

namespace lockstep {
namespace {

// Runs a layer whose result joins the residual stream in `from`, giving `to`.
// Returns the next norm's input. A stream in the compute type is the addend of
// the layer's last matmul, and one in FP32 is left for that norm to add to.
template <typename Layer>
NormForward AddBranch(const Layer& layer, Pass& pass, BufferId from,
                      BufferId to) {
  if (pass.work().narrow_residual) {
    Forward(layer, pass, pass[to], pass[from]);
    return {.x = pass[to]};
  }
  const Tensor branch = pass[pass.model().branch];
  Forward(layer, pass, branch, /*addend=*/{});
  return {.x = pass[from], .addend = branch, .sum = pass[to]};
}

void Normalize(const NormLayer& layer, Pass& pass, NormForward input,
               BufferId out) {
  input.out = pass[out];
  Forward(layer, pass, input);
}

// As far as the MLP's input.
void ForwardAttentionHalf(const TransformerBlock& block, Pass& pass,
                          const NormForward& input) {
  Normalize(block.attention_norm, pass, input, block.attention.input);
  Normalize(block.mlp_norm, pass,
            AddBranch(block.attention, pass, block.input, block.middle),
            block.mlp.input);
}

void RecomputeBlock(const TransformerBlock& block, Pass& pass) {
  const NormForward input{.x = pass[block.input]};
  if (pass.work().recompute == Recompute::kBlocks) {
    ForwardAttentionHalf(block, pass, input);
  } else {
    Normalize(block.attention_norm, pass, input, block.attention.input);
    RemakeInputs(block.attention, pass);
    Normalize(block.mlp_norm, pass, {.x = pass[block.middle]}, block.mlp.input);
  }
  Remake(block.mlp, pass);
}

// Adds the gradient through the norm to the stream's, and leaves that in
// d_branch.
void BackwardResidualNorm(const NormLayer& layer, Pass& pass, BufferId sum,
                          bool is_first = false) {
  const ModelDescription& model = pass.model();
  NormBackward op{.x = pass[sum],
                  .d_out = pass[model.d_normed],
                  .d_x = pass[model.d_branch]};
  if (pass.work().narrow_residual) {
    op.accumulate = !is_first;
  } else {
    op.d_residual = pass[model.d_residual];
    if (is_first) pass.stream().Run(Zero{op.d_residual});
  }
  Backward(layer, pass, op);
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
  NormForward stream{.x = pass[model.blocks.front().input]};
  for (int i = 0; i < layers; ++i) {
    const TransformerBlock& block = model.blocks[i];
    const bool is_last = i + 1 == layers;
    pass.EnterBlock(i, is_last ? -1 : i + 1);
    ForwardAttentionHalf(block, pass, stream);
    stream = AddBranch(block.mlp, pass, block.middle,
                       is_last ? model.final_input : model.blocks[i + 1].input);
  }
  Normalize(model.final_norm, pass, stream, model.final_normed);
}

void BackwardTransformer(Pass& pass) {
  const ModelDescription& model = pass.model();
  const int last = model.shape.layers() - 1;
  pass.stream().BeginPhase("backward");
  BackwardResidualNorm(model.final_norm, pass, model.final_input,
                       /*is_first=*/true);
  for (int i = last; i >= model.first_backward_block; --i) {
    pass.EnterBlock(i, i > model.first_backward_block ? i - 1 : -1);
    // The last block's activations are still in the shared buffers.
    if (pass.work().recompute != Recompute::kNone && i < last)
      RecomputeBlock(model.blocks[i], pass);
    BackwardBlock(pass, i);
  }
  if (model.TrainsEmbeddings())
    BackwardEmbeddings(
        pass,
        pass[pass.work().narrow_residual ? model.d_branch : model.d_residual]);
}

}  // namespace lockstep
