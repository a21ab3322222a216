#include "worker/engine/transformer.h"

#include "worker/engine/activation_offloader.h"
#include "worker/engine/layers/attention.h"
#include "worker/engine/layers/balance_loss.h"
#include "worker/engine/layers/embedding.h"
#include "worker/engine/layers/experts.h"
#include "worker/engine/layers/gated_delta.h"
#include "worker/engine/layers/mlp.h"
#include "worker/engine/layers/mlp_and_experts.h"
#include "worker/engine/layers/per_layer_inputs.h"
#include "worker/engine/layers/residual.h"
#include "worker/engine/layers/rope_table.h"

namespace lockstep {
namespace {

void ReadInput(const Branch& branch, LayerContext& context,
               const Residual& residual) {
  ReadResidual(branch.norm_before, context, residual, context[branch.input()],
               *branch.linear_layers().front());
}

bool RunsInTiles(const Branch& branch, const LayerContext& context) {
  return branch.is_tokenwise && context.work().tiles();
}

// The residual goes on in `to`.
Residual ForwardTile(const Branch& branch, LayerContext& context,
                     const Residual& residual, BufferId to) {
  const LayerOutput output = OutputFor(branch, context, to);
  ReadInput(branch, context, residual);
  std::visit(
      [&](const auto& layer) {
        Forward(layer, context, output.out, output.addend);
      },
      branch.layer);
  return FinishBranch(branch, context, to);
}

Residual ForwardBranch(const Branch& branch, LayerContext& context,
                       const Residual& residual, BufferId to) {
  if (!RunsInTiles(branch, context))
    return ForwardTile(branch, context, residual, to);
  Residual result;
  context.ForEachTile([&] {
    const auto [value, addend, sum] = ForwardTile(
        branch, context,
        {context.TileOf(residual.value), context.TileOf(residual.addend),
         context.TileOf(residual.sum)},
        to);
    result = {context.WholeOf(value), context.WholeOf(addend),
              context.WholeOf(sum)};
  });
  return result;
}

Residual ForwardBlock(const TransformerBlock& block, LayerContext& context,
                      Residual residual, BufferId to) {
  for (size_t i = 0; i < block.size(); ++i)
    residual = ForwardBranch(block[i], context, residual,
                             i + 1 < block.size() ? block[i + 1].residual : to);
  return residual;
}

void RecomputeBranch(const Branch& branch, LayerContext& context,
                     const Residual& residual) {
  ReadInput(branch, context, residual);
  std::visit([&](const auto& layer) { RecomputeActivations(layer, context); },
             branch.layer);
}

// Nothing was kept of it. Its output is not needed, and goes where the last
// block's did.
void RecomputeTile(const Branch& branch, LayerContext& context) {
  const Residual residual{context[branch.residual]};
  if (!branch.recomputes_in_whole)
    return RecomputeBranch(branch, context, residual);
  ForwardTile(branch, context, residual, context.model().final_input);
}

void RecomputeBlock(const TransformerBlock& block, LayerContext& context) {
  const bool keeps_residuals = context.work().recompute < Recompute::kBlocks;
  Residual residual{context[block.front().residual]};
  for (size_t i = 0; i < block.size(); ++i) {
    const Branch& branch = block[i];
    if (keeps_residuals) {
      residual = {context[branch.residual]};
    } else if (i + 1 < block.size()) {
      residual =
          ForwardBranch(branch, context, residual, block[i + 1].residual);
      continue;
    }
    if (RunsInTiles(branch, context)) {
      SumResidual(residual, context);
    } else {
      RecomputeBranch(branch, context, residual);
    }
  }
}

// `next` if a norm can write its gradient in FP8, which a tile lays out alone.
const Branch* UnlessInTiles(const Branch* next, const LayerContext& context) {
  return next != nullptr && RunsInTiles(*next, context) ? nullptr : next;
}

// `next` is the branch that backward takes after this, or null.
void BackwardTile(const Branch& branch, LayerContext& context,
                  const Branch* next) {
  const Tensor d_input = context[context.model().d_normed];
  const Tensor d_out = BackwardFinishBranch(branch, context);
  std::visit(
      [&](const auto& layer) { Backward(layer, context, d_out, d_input); },
      branch.layer);
  BackwardReadResidual(branch.norm_before, context, context[branch.residual],
                       UnlessInTiles(next, context));
}

void BackwardBranch(const Branch& branch, LayerContext& context,
                    const Branch* next) {
  if (!RunsInTiles(branch, context)) return BackwardTile(branch, context, next);
  context.ForEachTile([&] {
    RecomputeTile(branch, context);
    BackwardTile(branch, context, /*next=*/nullptr);
  });
}

void BackwardBlock(const TransformerBlock& block, LayerContext& context,
                   const Branch* next) {
  for (size_t i = block.size(); i-- > 0;)
    BackwardBranch(block[i], context, i > 0 ? &block[i - 1] : next);
}

// Null for a block that backward does not reach.
const Branch* LastBranchOf(const ModelDescription& model, int block) {
  return block < model.first_backward_block ? nullptr
                                            : &model.blocks[block].back();
}

// The head is linear, so its input can take the factor on its logits.
void ScaleForLogits(LayerContext& context, BufferId rows) {
  if (const auto scale = context.model().architecture.head.logit_scale)
    context.stream().Run(
        Convert{.in = context[rows], .out = context[rows], .scale = *scale});
}

}  // namespace

absl::Status PrepareTransformer(LayerContext& context) {
  const Arena& arena = context.arena();
  const std::vector<RopeSpec>& ropes = context.model().architecture.ropes;
  for (size_t i = 0; i < ropes.size(); ++i)
    RETURN_IF_ERROR(UploadRopeTable(
        ropes[i].frequencies, arena[arena.plan().rope_tables[i]],
        arena.plan().short_rope_positions, context.stream()));
  return absl::OkStatus();
}

void ForwardTransformer(LayerContext& context, const MicroBatch& batch) {
  const ModelDescription& model = context.model();
  context.Begin(batch);
  context.stream().BeginPhase("forward");
  ClearTally(context);
  Residual residual{context[model.blocks.front().front().residual]};
  Forward(model.embedding, context, residual.value);
  for (int i = 0; i < model.block_count(); ++i) {
    const bool is_last = i + 1 == model.block_count();
    context.weights().EnterBlock(i, is_last ? -1 : i + 1);
    if (ActivationOffloader* offloader = context.offloader()) {
      residual = SumResidual(residual, context);
      offloader->BeforeForward(i, context);
    }
    residual = ForwardBlock(
        model.blocks[i], context, residual,
        is_last ? model.final_input : model.blocks[i + 1].front().residual);
  }
  ReadResidual(model.final_norm, context, residual, context[model.final_normed],
               model.head);
  ScaleForLogits(context, model.final_normed);
}

void BackwardTransformer(LayerContext& context) {
  const ModelDescription& model = context.model();
  const int last = model.block_count() - 1;
  context.stream().BeginPhase("backward");
  context.BeginBackward();
  BackwardBalanceLoss(context);
  ScaleForLogits(context, model.d_normed);
  BackwardReadResidual(model.final_norm, context, context[model.final_input],
                       UnlessInTiles(LastBranchOf(model, last), context),
                       /*is_first=*/true);
  for (int i = last; i >= model.first_backward_block; --i) {
    context.weights().EnterBlock(i,
                                 i > model.first_backward_block ? i - 1 : -1);
    if (ActivationOffloader* offloader = context.offloader())
      offloader->BeforeBackward(i, context);
    // The last block's activations are still in the shared buffers.
    if (context.work().recompute != Recompute::kNone && i < last)
      RecomputeBlock(model.blocks[i], context);
    BackwardBlock(model.blocks[i], context, LastBranchOf(model, i - 1));
  }
  if (model.embedding.Trains())
    Backward(model.embedding, context, ResidualGradient(context));
}

}  // namespace lockstep
