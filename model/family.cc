#include "model/family.h"

#include <algorithm>

namespace lockstep {

const std::vector<Family>& Families() {
  static const std::vector<Family> kFamilies = {Gpt2Family(), LlamaFamily(),
                                                MistralFamily(), Qwen2Family(),
                                                Qwen3Family()};
  return kFamilies;
}

const Family* FindFamily(const std::string& model_type) {
  const auto found =
      std::ranges::find(Families(), model_type, &Family::model_type);
  return found == Families().end() ? nullptr : &*found;
}

}  // namespace lockstep
