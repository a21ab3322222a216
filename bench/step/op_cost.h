#pragma once

#include <algorithm>
#include <string>

#include "fit/hardware.h"
#include "worker/engine/op_cost.h"

namespace lockstep {

// The op's name, and a matmul's shape. A plus marks an epilogue.
std::string LabelOf(const Op& op);

struct Roofline {
  double flops = 0;
  double bytes_per_second = 0;

  double ComputeSeconds(const OpCost& cost) const {
    return cost.flops / (cost.in_fp8 ? kFp8SpeedUp * flops : flops);
  }
  bool ComputeBound(const OpCost& cost) const {
    return ComputeSeconds(cost) > cost.bytes / bytes_per_second;
  }
  double SecondsFor(const OpCost& cost) const {
    return std::max(ComputeSeconds(cost), cost.bytes / bytes_per_second);
  }
};

inline Roofline NominalRoofline(const Hardware& hardware, DType compute) {
  return {compute == DType::kF32 ? hardware.single_flops : hardware.half_flops,
          hardware.memory_bytes_per_second};
}

}  // namespace lockstep
