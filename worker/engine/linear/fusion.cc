#include "worker/engine/linear/fusion.h"

namespace lockstep {

bool TakesEpilogue(const LinearLayer& layer, const LayerContext& context,
                   const MatMul& op) {
  // On the CPU, an expert's few rows are still in the cache.
  if (layer.group_ends.present() && !context.work().on_gpu)
    return op.is_gated();
  if (!context.work().fuses) return false;
  // In FP8, an adapter's share is only added afterwards.
  return !context.fp8().AppliesTo(layer) ||
         (op.fp8.present() && layer.weight->overlays.empty());
}

Fp8Output FuseConversion(const LinearLayer& layer, LayerContext& context,
                         Fp8Operand operand) {
  if (!context.work().fuses || !context.fp8().AppliesTo(layer)) return {};
  return context.fp8().PlaceForProducer(layer, operand);
}

Fp8Output OnlyInFp8(const LinearLayer& layer, const LayerContext& context,
                    Fp8Operand operand) {
  if (!context.work().fuses || !context.fp8().AppliesTo(layer) ||
      !layer.weight->overlays.empty() ||
      (layer.bias != nullptr && layer.bias->needs_gradient()))
    return {};
  return context.fp8().PlaceOf(layer, operand);
}

}  // namespace lockstep
