#include "worker/model/activations.h"

#include "config/parameter_layout.h"

namespace lockstep {
namespace {

Tensor OfBlock(const Arena& arena, int block, const std::string& name) {
  const Tensor own = arena[BlockPrefix(block) + name];
  return own.present() ? own : arena[BlockPrefix(0) + name];
}

}  // namespace

Activations::Activations(const Arena& arena, int layers)
    : branch(arena["branch"]),
      final_input(OfBlock(arena, layers, "input")),
      final_normed(arena["final_normed"]),
      final_stats(arena["final_stats"]),
      logits(arena["logits"]),
      losses(arena["losses"]),
      rope_table(arena["rope_table"]),
      d_residual(arena["d_residual"]),
      d_branch(arena["d_branch"]),
      d_normed(arena["d_normed"]),
      d_activated(arena["d_activated"]),
      d_attended(arena["d_attended"]),
      d_qkv(arena["d_qkv"]),
      attention_workspace(arena["attention_workspace"]) {
  for (int i = 0; i < layers; ++i) {
    const auto get = [&](const std::string& name) {
      return OfBlock(arena, i, name);
    };
    blocks.push_back({.input = get("input"),
                      .attention_input = get("attention_input"),
                      .attention_stats = get("attention_stats"),
                      .qkv = get("qkv"),
                      .normed_qk = get("normed_qk"),
                      .qk_stats = get("qk_stats"),
                      .attended = get("attended"),
                      .log_sum_exp = get("log_sum_exp"),
                      .middle = get("middle"),
                      .mlp_input = get("mlp_input"),
                      .mlp_stats = get("mlp_stats"),
                      .hidden = get("hidden"),
                      .activated = get("activated")});
  }
}

}  // namespace lockstep
