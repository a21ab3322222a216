#include "model/layers/experts.h"

#include <algorithm>

namespace lockstep {
namespace {

std::vector<Module> ExpertModules(const std::vector<std::string>& names,
                                  const std::vector<int64_t>& outputs,
                                  const Declarer& declarer) {
  std::vector<Module> modules = declarer.Fused(names, outputs);
  for (Module& module : modules) {
    module.form = declarer.names().experts_form;
    if (module.form == Module::Form::kFusedExperts &&
        modules.size() < outputs.size())
      module.interleaving.run = 1;
  }
  return modules;
}

MlpLayer DeclareExpertMlps(const ExpertsSpec& spec, Declarer& declarer) {
  const ModuleNames& names = declarer.names();
  const MlpSpec& expert = spec.expert;
  const TokenBuffer::Rows rows{.per_token = spec.per_token};
  MlpLayer layer{.spec = expert};
  layer.in = DeclareLinear(
      {.name = "experts_in",
       .modules = ExpertModules(names.experts_in, {expert.width, expert.width},
                                declarer),
       .inputs = declarer.width(),
       .has_bias = expert.has_bias,
       .initializer = declarer.Normal(),
       .experts = spec.count},
      declarer);
  layer.out =
      DeclareLinear({.name = "experts_out",
                     .modules = ExpertModules({names.experts_out},
                                              {declarer.width()}, declarer),
                     .inputs = expert.width,
                     .has_bias = expert.has_bias,
                     .initializer = declarer.ResidualNormal(),
                     .experts = spec.count},
                    declarer);
  layer.in.group_ends = layer.out.group_ends =
      declarer.Saved(TokenBuffer::Cost::kCannotRecompute,
                     {.name = "experts.ends",
                      .type = TokenBuffer::Type::kIndex,
                      .rows = {.per_token = 0, .fixed = 1},
                      .cols = spec.count});
  // Backward gathers it again from the layer's input, which is k times smaller.
  layer.input = declarer.Scratch({.name = "experts.gathered",
                                  .rows = rows,
                                  .cols = declarer.width(),
                                  .lora_cols = layer.in.weight->lora_cols});
  DeclareHiddenBuffers(layer, "mlp", rows, declarer);
  return layer;
}

SharedExpert DeclareSharedExpert(const MlpSpec& spec, Declarer& declarer) {
  const ModuleNames& names = declarer.names();
  SharedExpert shared;
  shared.gate = DeclareLinear(
      {.name = "shared_expert_gate",
       .modules = {{declarer.Theirs(names.shared_expert_gate), 1}},
       .inputs = declarer.width(),
       .initializer = declarer.Normal(),
       .is_router = true},
      declarer);
  shared.mlp = DeclareMlp(
      spec, {"shared_expert", names.shared_expert_in, names.shared_expert_out},
      declarer);
  shared.gate_logit =
      declarer.Saved(TokenBuffer::Cost::kCannotRecompute,
                     {.name = "shared_expert.gate_logit",
                      .cols = 1,
                      .lora_cols = shared.gate.weight->lora_cols});
  shared.output =
      declarer.Saved(TokenBuffer::Cost::kMlpMatMul,
                     {.name = "shared_expert.output",
                      .cols = declarer.width(),
                      .lora_cols = shared.mlp.out.weight->lora_cols});
  return shared;
}

// It is small, and keeping it means that recomputation cannot route otherwise.
// A job in tiles cannot afford that, and routes each tile again.
void DeclareRouting(ExpertsLayer& layer, Declarer& declarer) {
  using enum TokenBuffer::Type;
  const int64_t picks = layer.spec.per_token;
  const auto kept = [&](const char* name, TokenBuffer::Type type, int64_t cols,
                        bool is_tallied = false) {
    return declarer.Saved(
        TokenBuffer::Cost::kCannotRecompute,
        {.name = name, .type = type, .cols = cols, .spans_tiles = is_tallied});
  };
  layer.probabilities = kept("router.probabilities", kFp32, layer.spec.count,
                             /*is_tallied=*/true);
  layer.picks = kept("router.picks", kIndex, picks, /*is_tallied=*/true);
  layer.weights = kept("router.weights", kFp32, picks);
  layer.rows = kept("router.rows", kIndex, picks);
  layer.tokens = kept("router.tokens", kIndex, picks);
  layer.d_weights = declarer.ForBackward(
      {.name = "router.d_weights", .type = kFp32, .cols = picks});
  layer.d_logits =
      declarer.ForBackward({.name = "router.d_logits",
                            .cols = layer.spec.count,
                            .lora_cols = layer.router.weight->lora_cols});
}

void DeclareScaledRouter(ExpertsLayer& layer, Declarer& declarer) {
  layer.expert_scales =
      declarer.inventory().Add({.name = declarer.Ours("expert_scales.weight"),
                                .role = ParameterRole::kGain,
                                .initializer = {.scale = 1}},
                               {{declarer.Theirs("router.per_expert_scale"),
                                 layer.spec.count, Module::Form::kTensor}});
  layer.router_input =
      DeclareInput(layer.router, TokenBuffer::Cost::kElementwise,
                   {.name = "router.input"}, declarer);
  layer.d_router_input = declarer.ForBackward(
      {.name = "router.d_input", .cols = declarer.width()});
  layer.scaled_weights = declarer.Saved(TokenBuffer::Cost::kCannotRecompute,
                                        {.name = "router.scaled_weights",
                                         .type = TokenBuffer::Type::kFp32,
                                         .cols = layer.spec.per_token});
}

}  // namespace

ExpertsLayer Declare(const ExpertsSpec& spec, Declarer& declarer) {
  ExpertsLayer layer{.spec = spec, .index = declarer.NextExpertsIndex()};
  layer.router = DeclareLinear(
      {.name = "router",
       .modules = {{declarer.Theirs(declarer.names().router), spec.count}},
       .inputs = declarer.width(),
       .has_bias = spec.router_bias,
       .initializer = declarer.Normal(),
       .is_router = true},
      declarer);
  layer.experts = DeclareExpertMlps(spec, declarer);
  int64_t lora_cols = layer.router.weight->lora_cols;
  if (spec.shared) {
    const SharedExpert& shared =
        layer.shared.emplace(DeclareSharedExpert(*spec.shared, declarer));
    lora_cols = std::max({lora_cols, shared.gate.weight->lora_cols,
                          shared.mlp.in.weight->lora_cols});
  }
  layer.input =
      declarer.Saved(TokenBuffer::Cost::kElementwise, {.name = "experts.input",
                                                       .cols = declarer.width(),
                                                       .lora_cols = lora_cols});
  if (layer.shared) layer.shared->mlp.input = layer.input;
  DeclareRouting(layer, declarer);
  layer.router_input = layer.input;
  layer.scaled_weights = layer.weights;
  if (spec.has_scaled_router) DeclareScaledRouter(layer, declarer);
  layer.experts.in.group_tokens = layer.experts.out.group_tokens = layer.tokens;
  layer.outputs =
      declarer.Saved(TokenBuffer::Cost::kMlpMatMul,
                     {.name = "experts.outputs",
                      .rows = {.per_token = spec.per_token},
                      .cols = declarer.width(),
                      .lora_cols = layer.experts.out.weight->lora_cols});
  return layer;
}

RoutingTally DeclareRoutingTally(const std::vector<ExpertsSpec>& layers,
                                 Declarer& declarer) {
  if (layers.empty()) return {};
  const int64_t experts = layers.front().count;
  const auto by_token = [&](const char* name, int64_t cols) {
    return declarer.ForBackward(
        {.name = name, .type = TokenBuffer::Type::kFp32, .cols = cols});
  };
  return {.layers = std::ssize(layers),
          .experts = experts,
          .pick_counts = by_token("tally.pick_counts", experts),
          .probability_sums = by_token("tally.probability_sums", experts),
          .losses = by_token("tally.losses", 1)};
}

}  // namespace lockstep
