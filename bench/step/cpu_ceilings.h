#pragma once

#include <optional>

namespace lockstep {

// The best of several trials on all the threads at once. The arithmetic is
// multiply-adds on registers alone, which no real matmul can beat.
struct CpuCeilings {
  double fp32_flops = 0;
  std::optional<double> bf16_flops;  // None without BF16 instructions.
  double bytes_per_second = 0;       // Read and written, updating in place.
};

// For the instruction set that LOCKSTEP_CPU_ISA allows.
CpuCeilings MeasureCpuCeilings(int threads);

}  // namespace lockstep
