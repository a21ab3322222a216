#pragma once

#include <algorithm>
#include <string>

#include "kernels/ops.h"
#include "plan/hardware.h"

namespace lockstep {

struct OpCost {
  int64_t calls = 0;
  double seconds = 0;
  // The least that the op could do: each operand read or written once, and
  // attention over whole causal sequences.
  double bytes = 0;
  double flops = 0;
};

OpCost LeastWorkOf(const Op& op);

// The op's name, and a product's shape.
std::string LabelOf(const Op& op);

struct Roofline {
  double flops = 0;
  double bytes_per_second = 0;

  bool ComputeBound(const OpCost& cost) const {
    return cost.flops / flops > cost.bytes / bytes_per_second;
  }
  double SecondsFor(const OpCost& cost) const {
    return std::max(cost.flops / flops, cost.bytes / bytes_per_second);
  }
};

inline Roofline NominalRoofline(const Hardware& hardware, DType compute) {
  return {compute == DType::kF32 ? hardware.single_flops : hardware.half_flops,
          hardware.memory_bytes_per_second};
}

}  // namespace lockstep
