#include "model/family.h"

#include <algorithm>

namespace lockstep {

const std::vector<Family>& Families() {
  static const std::vector<Family> kFamilies = {
      Gemma3Family(),  Gemma4Family(),   Gpt2Family(),    GptOssFamily(),
      GraniteFamily(), LlamaFamily(),    MistralFamily(), MixtralFamily(),
      Olmo2Family(),   Olmo3Family(),    Phi3Family(),    Qwen2Family(),
      Qwen3Family(),   Qwen3MoeFamily(), Qwen35Family(),  Qwen35MoeFamily(),
      SmolLm3Family()};
  return kFamilies;
}

const Family* FindFamily(const std::string& model_type) {
  const auto found =
      std::ranges::find(Families(), model_type, &Family::model_type);
  return found == Families().end() ? nullptr : &*found;
}

std::string PerLayerTableOf(const v1::ModelShape& shape) {
  if (shape.per_layer_input_width() == 0) return "";
  return BodyNameOf(shape) + kPerLayerTokensModule + ".weight";
}

std::string BodyNameOf(const v1::ModelShape& shape) {
  return FindFamily(shape.family())->modules.body +
         (shape.wrapper().empty() ? "" : "language_model.");
}

}  // namespace lockstep
