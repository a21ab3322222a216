#include "model/layers/branch.h"

namespace lockstep {
namespace {

struct BranchNames {
  std::string ours;
  std::string norm_before;
  std::string norm_after;
};

BranchNames NamesOf(const LayerSpec& layer, const ModuleNames& names) {
  if (std::holds_alternative<AttentionSpec>(layer))
    return {"attention", names.attention_norm, names.after_attention_norm};
  return {"mlp", names.mlp_norm, names.after_mlp_norm};
}

}  // namespace

TransformerBlock DeclareBlock(const std::vector<ResidualBranchSpec>& branches,
                              Declarer& declarer) {
  using enum TokenBuffer::Cost;
  TransformerBlock block;
  for (const ResidualBranchSpec& spec : branches) {
    const BranchNames names = NamesOf(spec.layer, declarer.names());
    // Recomputation starts from the block's input, and stops short of its last
    // matmul.
    const bool is_first = block.empty();
    const bool is_last = block.size() + 1 == branches.size();
    Branch& branch = block.emplace_back(Branch{.scale = spec.scale});
    if (spec.norm_before)
      branch.norm_before =
          DeclareResidualNorm(*spec.norm_before, names.ours + "_norm",
                              names.norm_before, kWholeBlock, declarer);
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
    branch.residual = declarer.Saved(is_first ? kCannotRecompute : kWholeBlock,
                                     {.name = names.ours + ".residual",
                                      .type = TokenBuffer::Type::kResidual,
                                      .cols = declarer.width()});
  }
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
