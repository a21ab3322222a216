#include "model/layers/norm.h"

#include "model/layers/linear.h"

namespace lockstep {

NormLayer DeclareNorm(const NormSpec& spec, const std::string& name,
                      const Module& module, int64_t groups,
                      TokenBuffer::Cost cost, Declarer& declarer) {
  return {.spec = spec,
          .gain = declarer.inventory().Add(
              {.name = declarer.Ours(name + ".weight"),
               .role = ParameterRole::kGain,
               .initializer = {.scale = 1.0 - spec.gain_offset}},
              {module}),
          .bias = spec.is_layer_norm
                      ? DeclareBias(name, {module}, /*experts=*/0, declarer)
                      : nullptr,
          .stats = declarer.Saved(cost, {.name = name + ".stats",
                                         .type = TokenBuffer::Type::kFp32,
                                         .cols = 2 * groups})};
}

}  // namespace lockstep
