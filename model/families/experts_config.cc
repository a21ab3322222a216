#include "model/families/experts_config.h"

namespace lockstep {

v1::ModelShape::Experts& ReadExperts(const ConfigKeys& keys,
                                     const ExpertDefaults& defaults,
                                     v1::ModelShape& shape) {
  // What the routing kernels take.
  constexpr int kMostExperts = 1024;
  constexpr int kMostPerToken = 32;
  v1::ModelShape::Experts& experts = *shape.mutable_experts();
  const int local =
      keys.Integer("num_local_experts", defaults.count, 1, kMostExperts);
  experts.set_count(keys.Integer("num_experts", local, 1, kMostExperts));
  if (!keys["num_local_experts"].is_null() && local != experts.count())
    keys.Refuse("num_experts", "it must equal \"num_local_experts\"");
  experts.set_per_token(keys.Integer(defaults.per_token_key, defaults.per_token,
                                     1, kMostPerToken));
  if (experts.per_token() > experts.count())
    keys.Refuse(defaults.per_token_key,
                fmt::format("a token cannot pick {} of {} experts",
                            experts.per_token(), experts.count()));
  // gpt-oss's config has this too, which transformers ignores.
  if (!keys["experts_per_token"].is_null() &&
      keys["experts_per_token"] != experts.per_token())
    keys.Refuse("experts_per_token",
                fmt::format("it must equal \"num_experts_per_tok\", {}",
                            experts.per_token()));
  constexpr const char* kSharedWidth = "shared_expert_intermediate_size";
  if (defaults.shared_width > 0) {
    experts.set_shared_width(keys.Integer(kSharedWidth, defaults.shared_width));
    return experts;
  }
  for (const char* key :
       {kSharedWidth, "n_shared_experts", "num_shared_experts"}) {
    if (keys.Integer(key, 0, 0) > 0)
      keys.Refuse(key, "this family has no shared expert");
  }
  return experts;
}

}  // namespace lockstep
