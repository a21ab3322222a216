#include "model/layers/branch.h"

#include <algorithm>
#include <span>

namespace lockstep {
namespace {

struct BranchNames {
  std::string ours;
  std::string norm_before;
  std::string norm_after;
};

BranchNames NamesOf(const LayerSpec& layer, const ModuleNames& names) {
  if (std::holds_alternative<AttentionSpec>(layer) ||
      std::holds_alternative<GatedDeltaSpec>(layer))
    return {"attention", names.attention_norm, names.after_attention_norm};
  if (std::holds_alternative<PerLayerInputSpec>(layer))
    return {"per_layer", "", "post_per_layer_input_norm"};
  return {"mlp", names.mlp_norm, names.after_mlp_norm};
}

bool WorksTokenByToken(const LayerSpec& layer) {
  return std::holds_alternative<MlpSpec>(layer) ||
         std::holds_alternative<ExpertsSpec>(layer) ||
         std::holds_alternative<MlpAndExpertsSpec>(layer) ||
         std::holds_alternative<PerLayerInputSpec>(layer);
}

bool NeedsWholeForward(const TokenBuffer& buffer) {
  return buffer.lifetime == TokenBuffer::Lifetime::kUntilBackward &&
         buffer.cost >= TokenBuffer::Cost::kWholeBlock;
}

// The input of the first of `rest`, the branches that end its block.
BufferId DeclareResidual(const std::string& name, bool is_first,
                         std::span<const ResidualBranchSpec> rest,
                         Declarer& declarer) {
  TokenBuffer buffer{.name = name + ".residual",
                     .type = TokenBuffer::Type::kResidual,
                     .cols = declarer.width(),
                     .spans_tiles = true,
                     .can_offload = is_first};
  if (is_first)
    return declarer.Saved(TokenBuffer::Cost::kCannotRecompute, buffer);
  if (std::ranges::all_of(rest, WorksTokenByToken, &ResidualBranchSpec::layer))
    buffer.phases = TokenBuffer::kOutsideMixerBackward;
  return declarer.Saved(TokenBuffer::Cost::kWholeBlock, buffer);
}

const Parameter* DeclareLayerScalar(Declarer& declarer) {
  return declarer.inventory().Add(
      {.name = declarer.Ours("layer_scalar.weight"),
       .role = ParameterRole::kGain,
       .is_constant = true,
       .initializer = {.scale = 1}},
      {{declarer.Theirs("layer_scalar"), 1, Module::Form::kTensor}});
}

}  // namespace

TransformerBlock DeclareBlock(const std::vector<ResidualBranchSpec>& branches,
                              Declarer& declarer) {
  using enum TokenBuffer::Cost;
  Inventory& inventory = declarer.inventory();
  TransformerBlock block;
  for (const ResidualBranchSpec& spec : branches) {
    const BranchNames names = NamesOf(spec.layer, declarer.names());
    // Recomputation starts from the block's input, and stops short of its last
    // matmul.
    const auto index = static_cast<int>(block.size());
    const bool is_last = block.size() + 1 == branches.size();
    Branch& branch = block.emplace_back(Branch{.scale = spec.scale});
    branch.is_tokenwise = index > 0 && WorksTokenByToken(spec.layer);
    inventory.SetTokenwiseBranch(branch.is_tokenwise ? index : -1);
    if (spec.norm_before)
      branch.norm_before =
          DeclareResidualNorm(*spec.norm_before, names.ours + "_norm",
                              names.norm_before, kWholeBlock, declarer);
    const size_t first_buffer = inventory.buffers().size();
    std::visit([&](const auto& own) { branch.layer = Declare(own, declarer); },
               spec.layer);
    if (spec.norm_after) {
      const TokenBuffer::Cost cost = is_last ? kCannotRecompute : kWholeBlock;
      branch.norm_after =
          DeclareResidualNorm(*spec.norm_after, "after_" + names.ours + "_norm",
                              names.norm_after, cost, declarer);
      branch.result = declarer.Saved(
          cost, {.name = names.ours + ".result", .cols = declarer.width()});
    }
    if (spec.has_scalar) branch.scalar = DeclareLayerScalar(declarer);
    branch.recomputes_in_whole = std::ranges::any_of(
        std::span(inventory.buffers()).subspan(first_buffer),
        NeedsWholeForward);
    branch.residual =
        DeclareResidual(names.ours, /*is_first=*/index == 0,
                        std::span(branches).subspan(index), declarer);
  }
  inventory.SetTokenwiseBranch(-1);
  return block;
}

NormLayer DeclareResidualNorm(const NormSpec& spec, const std::string& name,
                              const std::string& module, TokenBuffer::Cost cost,
                              Declarer& declarer) {
  declarer.inventory().NextStage();
  return DeclareNorm(spec, name, {declarer.Theirs(module), declarer.width()},
                     /*groups=*/1, cost, declarer);
}

}  // namespace lockstep
