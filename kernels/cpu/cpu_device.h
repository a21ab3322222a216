#pragma once

#include <memory>
#include <optional>

#include "kernels/cpu/instruction_set.h"
#include "kernels/cpu/tile_kernel.h"
#include "kernels/device.h"

namespace lockstep {

struct CpuOptions {
  int threads = 1;
  // All of a process's CPU devices must use the same one at a time.
  cpu::InstructionSet instruction_set = cpu::BestInstructionSet();
  // Multiplies BF16 operands in place of the instruction set's own kernel.
  std::optional<cpu::TileKernel> bf16_kernel;
};

// The tuned back end. It has no FP64. BF16 matmuls use AMX or AVX-512 BF16
// where they exist; everything else is widened to FP32.
std::unique_ptr<Device> CreateCpuDevice(const CpuOptions& options);

}  // namespace lockstep
