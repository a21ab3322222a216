#include "model/layers/attention.h"

#include <algorithm>

namespace lockstep {
namespace {

void DeclareQkNorms(AttentionLayer& layer, Declarer& declarer) {
  constexpr TokenBuffer::Cost kCost = TokenBuffer::Cost::kWholeBlock;
  const AttentionSpec& spec = layer.spec;
  const auto norm = [&](const char* name, const std::string& module,
                        int64_t heads) {
    const int64_t groups =
        spec.qk_norm == AttentionSpec::QkNorm::kEachHead ? heads : 1;
    return DeclareNorm(
        spec.norm, name,
        {declarer.Theirs(module), heads * spec.head_size / groups}, groups,
        kCost, declarer);
  };
  declarer.inventory().NextStage();
  layer.q_norm = norm("q_norm", declarer.names().q_norm, spec.heads);
  if (!spec.borrows())
    layer.k_norm =
        norm("k_norm", declarer.names().k_norm, spec.key_value_heads);
  layer.normed_qk = declarer.Saved(
      kCost,
      {.name = "attention.normed_qk", .cols = layer.k.end - layer.q.begin});
}

void DeclareAttentionBuffers(AttentionLayer& layer, Declarer& declarer) {
  using enum TokenBuffer::Cost;
  constexpr TokenBuffer::Type kFp32 = TokenBuffer::Type::kFp32;
  const int64_t queries = layer.q.size();
  layer.input = DeclareInput(layer.qkv, kElementwise,
                             {.name = "attention.input"}, declarer);
  layer.projected = declarer.Saved(
      kWholeBlock, {.name = "attention.projected", .cols = layer.v.end});
  layer.attended = declarer.Saved(
      kWholeBlock,
      {.name = "attention.attended",
       .cols = queries,
       .lora_cols = layer.spec.has_gate ? 0 : layer.out.weight->lora_cols});
  layer.gated = layer.spec.has_gate
                    ? DeclareInput(layer.out, kElementwise,
                                   {.name = "attention.gated"}, declarer)
                    : layer.attended;
  layer.log_sum_exp =
      declarer.Saved(kWholeBlock, {.name = "attention.log_sum_exp",
                                   .type = kFp32,
                                   .cols = layer.spec.heads});
  layer.d_attended =
      declarer.ForBackward({.name = "attention.d_attended",
                            .cols = queries,
                            .phases = TokenBuffer::kMixerBackward});
  layer.d_projected = declarer.ForBackward(
      {.name = "attention.d_projected",
       .cols = layer.v.end,
       .lora_cols = layer.qkv.weight->lora_cols,
       .phases = TokenBuffer::kMixerBackward | TokenBuffer::kInputBackward});
  const int64_t group_width =
      queries / layer.spec.key_width() * layer.spec.head_size;
  const int64_t least_cols =
      RoundUp(layer.spec.key_width() + group_width + 4 * layer.spec.heads, 4);
  layer.workspace =
      declarer.ForBackward({.name = "attention.workspace",
                            .type = kFp32,
                            .cols = 2 * queries,
                            .least_cols = std::min(least_cols, 2 * queries),
                            .phases = TokenBuffer::kMixerBackward,
                            .needs_whole_sequences = true});
}

void DeclareValueNormBuffers(AttentionLayer& layer, Declarer& declarer) {
  constexpr TokenBuffer::Cost kCost = TokenBuffer::Cost::kWholeBlock;
  const AttentionSpec& spec = layer.spec;
  layer.normed_v = declarer.Saved(
      kCost, {.name = "attention.normed_v", .cols = spec.key_width()});
  layer.v_stats = declarer.Saved(kCost, {.name = "v_norm.stats",
                                         .type = TokenBuffer::Type::kFp32,
                                         .cols = 2 * spec.key_value_heads});
  layer.zero_weight = declarer.Scratch({.name = "v_norm.weight",
                                        .rows = {.per_token = 0, .fixed = 1},
                                        .cols = spec.head_size});
}

void DeclareKeysAndValues(AttentionLayer& layer, Declarer& declarer) {
  const AttentionSpec& spec = layer.spec;
  const int64_t keys = spec.key_width();
  if (spec.norms_values && !spec.borrows())
    DeclareValueNormBuffers(layer, declarer);
  if (spec.borrows() || spec.keys_are_values)
    layer.d_unprojected =
        declarer.ForBackward({.name = "attention.d_unprojected",
                              .cols = spec.borrows() ? 2 * keys : keys});
  if (spec.lender < 0) return;
  const std::string lender = std::to_string(spec.lender);
  layer.lent = declarer.ForWholePass(
      {.name = "attention.lent." + lender, .cols = 2 * keys});
  layer.d_lent = declarer.ForWholePass({.name = "attention.d_lent." + lender,
                                        .type = TokenBuffer::Type::kFp32,
                                        .cols = 2 * keys,
                                        .only_for_backward = true});
  if (!spec.borrows()) return;
  const ModuleNames& names = declarer.names();
  for (const std::string& module : {names.qkv[1], names.qkv[2], names.k_norm})
    declarer.inventory().AddUnusedModule(declarer.Theirs(module));
}

}  // namespace

AttentionLayer Declare(const AttentionSpec& spec, Declarer& declarer) {
  const ModuleNames& names = declarer.names();
  const int64_t queries = spec.query_width();
  const int64_t keys = spec.borrows() ? 0 : spec.key_width();
  const int64_t values = spec.keys_are_values ? 0 : keys;
  const int64_t gates = spec.has_gate ? queries : 0;
  AttentionLayer layer{.spec = spec,
                       .gate = {0, gates},
                       .q = Range{0, queries}.Shifted(gates),
                       .k = Range{0, keys}.Shifted(gates + queries),
                       .v = Range{0, keys}.Shifted(gates + queries + values)};
  std::vector<int64_t> outputs = {gates + queries, keys, values};
  std::erase(outputs, 0);
  std::vector<Module> modules = declarer.Fused(names.qkv, outputs);
  // transformers has each head's query and then its gate.
  if (spec.has_gate)
    modules.front().interleaving = {.run = spec.head_size,
                                    .starts_with_second = true};
  layer.qkv = DeclareLinear({.name = "qkv",
                             .modules = modules,
                             .inputs = declarer.width(),
                             .has_bias = spec.qkv_bias,
                             .initializer = declarer.Normal()},
                            declarer);
  if (spec.qk_norm != AttentionSpec::QkNorm::kNone)
    DeclareQkNorms(layer, declarer);
  if (spec.has_sinks)
    layer.sinks = declarer.inventory().Add(
        {.name = declarer.Ours("attention_sinks.weight"),
         .role = ParameterRole::kGain,
         .initializer = declarer.Normal()},
        {{declarer.Theirs(names.sinks), spec.heads, Module::Form::kTensor}});
  layer.out = DeclareLinear(
      {.name = "attention_out",
       .modules = {{declarer.Theirs(names.attention_out), declarer.width()}},
       .inputs = queries,
       .has_bias = spec.output_bias,
       .initializer = declarer.ResidualNormal()},
      declarer);
  DeclareAttentionBuffers(layer, declarer);
  DeclareKeysAndValues(layer, declarer);
  return layer;
}

}  // namespace lockstep
