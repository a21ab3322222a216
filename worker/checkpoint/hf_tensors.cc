#include "worker/checkpoint/hf_tensors.h"

#include <fmt/core.h>

namespace lockstep {
namespace {

struct LayerName {
  std::string ours;
  std::string theirs;
  Range outputs;  // Empty for all.
  bool transposed = false;
};

std::vector<LayerName> Gpt2Block() {
  return {{"attention_norm", "ln_1"},
          {"qkv", "attn.c_attn", {}, true},
          {"attention_out", "attn.c_proj", {}, true},
          {"mlp_norm", "ln_2"},
          {"mlp_in", "mlp.c_fc", {}, true},
          {"mlp_out", "mlp.c_proj", {}, true}};
}

std::vector<LayerName> LlamaBlock(const v1::ModelShape& shape) {
  const QkvColumns qkv(shape);
  const int64_t mlp = shape.mlp_width();
  return {{"attention_norm", "input_layernorm"},
          {"qkv", "self_attn.q_proj", qkv.q},
          {"qkv", "self_attn.k_proj", qkv.k},
          {"qkv", "self_attn.v_proj", qkv.v},
          {"q_norm", "self_attn.q_norm"},
          {"k_norm", "self_attn.k_norm"},
          {"attention_out", "self_attn.o_proj"},
          {"mlp_norm", "post_attention_layernorm"},
          {"mlp_in", "mlp.gate_proj", {0, mlp}},
          {"mlp_in", "mlp.up_proj", {mlp, 2 * mlp}},
          {"mlp_out", "mlp.down_proj"}};
}

std::vector<LayerName> LayerNames(const v1::ModelShape& shape) {
  const bool gpt2 = shape.family() == "gpt2";
  const std::string body = HfBodyPrefix(shape);
  std::vector<LayerName> names = {
      {"tokens", body + (gpt2 ? "wte" : "embed_tokens")},
      {"positions", body + "wpe"}};
  for (int i = 0; i < shape.layers(); ++i) {
    for (LayerName& name : gpt2 ? Gpt2Block() : LlamaBlock(shape)) {
      name.ours = BlockPrefix(i) + name.ours;
      name.theirs = fmt::format("{}{}.{}.{}", body, gpt2 ? "h" : "layers", i,
                                name.theirs);
      names.push_back(name);
    }
  }
  names.push_back({"final_norm", body + (gpt2 ? "ln_f" : "norm")});
  names.push_back({"head", "lm_head"});
  return names;
}

}  // namespace

std::vector<int64_t> HfTensor::Shape() const {
  if (!parameter->is_matrix) return {elements.size()};
  const int64_t rows = elements.size() / parameter->cols;
  return transposed ? std::vector{parameter->cols, rows}
                    : std::vector{rows, parameter->cols};
}

std::vector<HfTensor> HfTensorsOf(const v1::ModelShape& shape,
                                  const ParameterLayout& layout) {
  std::vector<HfTensor> tensors;
  for (const LayerName& layer : LayerNames(shape)) {
    for (const char* suffix : {".weight", ".bias"}) {
      const Parameter* parameter = layout.Find(layer.ours + suffix);
      if (parameter == nullptr) continue;
      const int64_t per_output = parameter->is_matrix ? parameter->cols : 1;
      const Range part{layer.outputs.begin * per_output,
                       layer.outputs.end * per_output};
      tensors.push_back(
          {.name = layer.theirs + suffix,
           .parameter = parameter,
           .elements = part.size() > 0 ? part : Range{0, parameter->size()},
           .transposed = layer.transposed && parameter->is_matrix});
    }
  }
  return tensors;
}

std::string HfBodyPrefix(const v1::ModelShape& shape) {
  return shape.family() == "gpt2" ? "transformer." : "model.";
}

bool IsHfBuffer(const std::string& name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with("rotary_emb.inv_freq");
}

}  // namespace lockstep
