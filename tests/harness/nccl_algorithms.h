// NCCL_ALGO, and the arithmetic that each algorithm does.
#pragma once

#include <nccl.h>

#include <array>
#include <cstddef>
#include <string>
#include <vector>

namespace lockstep::harness {

enum NcclFunction {
  kAllReduce,
  kReduceScatter,
  kAllGather,
  kNcclFunctionCount
};
constexpr const char* kNcclFunctionNames[] = {"AllReduce", "ReduceScatter",
                                              "AllGather"};

// The fake machine has no switch for NVLS, no CollNet and no network for PAT.
enum class NcclAlgorithm { kNone, kRing, kTree };
using NcclAlgorithms = std::array<NcclAlgorithm, kNcclFunctionCount>;

// Chooses an algorithm for each function, or says what is wrong with `setting`.
ncclResult_t ParseAlgorithms(const std::string& setting,
                             NcclAlgorithms& chosen);

// 0 for a type that is not emulated.
size_t NcclTypeBytes(ncclDataType_t type);

// Reduces `count` elements of each rank's input into `output`, rounding to
// `type` at every step. The order depends on the algorithm but not on the
// calling rank; a ring ends at `last_rank`. The inputs are overwritten.
void ReduceInputs(const std::vector<std::byte*>& inputs, size_t count,
                  ncclDataType_t type, ncclRedOp_t op, NcclAlgorithm algorithm,
                  int last_rank, std::byte* output);

}  // namespace lockstep::harness
