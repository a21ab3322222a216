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
  experts.set_per_token(keys.Integer("num_experts_per_tok", defaults.per_token,
                                     1, kMostPerToken));
  if (experts.per_token() > experts.count())
    keys.Refuse("num_experts_per_tok",
                fmt::format("a token cannot pick {} of {} experts",
                            experts.per_token(), experts.count()));
  return experts;
}

}  // namespace lockstep
