// Operations that the lanes of a warp execute together. In the fragment
// layouts, as in the PTX manual, a lane is `member` lane % 4 of `group`
// lane / 4, and the low half of a register holds the earlier element.

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/half.h"
#include "tests/harness/process_state.h"
#include "tests/harness/simt.h"
#include "tests/harness/simt_block.h"
#include "tests/harness/tile_product.h"

namespace lockstep::harness {
namespace {

constexpr uint32_t kAllLanes = ~0U;

struct VoteOperands {
  bool predicate;
  uint32_t ballot;
};

struct ShuffleOperands {
  uint64_t offered;
  int source_lane;
  uint64_t received;
};

struct MatrixLoadOperands {
  uint32_t* registers;
  const uint16_t* row;
};

struct MmaOperands {
  float* d;
  const uint32_t* a;
  uint32_t b[2];
};

template <typename Operands>
Operands& OperandsOf(void* const* operands, int lane) {
  return *static_cast<Operands*>(operands[lane]);
}

void CompleteVote(void* const* operands, uint32_t mask) {
  uint32_t ballot = 0;
  for (uint32_t rest = mask; rest != 0; rest &= rest - 1) {
    const int lane = std::countr_zero(rest);
    if (OperandsOf<VoteOperands>(operands, lane).predicate) {
      ballot |= 1U << lane;
    }
  }
  for (uint32_t rest = mask; rest != 0; rest &= rest - 1) {
    OperandsOf<VoteOperands>(operands, std::countr_zero(rest)).ballot = ballot;
  }
}

// Reading a lane outside the mask is undefined, and gives poison here.
void CompleteShuffle(void* const* operands, uint32_t mask) {
  for (uint32_t rest = mask; rest != 0; rest &= rest - 1) {
    auto& own = OperandsOf<ShuffleOperands>(operands, std::countr_zero(rest));
    own.received =
        (mask >> own.source_lane & 1) != 0
            ? OperandsOf<ShuffleOperands>(operands, own.source_lane).offered
            : ~uint64_t{0};
  }
}

int SourceLane(int lane, ShuffleMode mode, int operand, int width) {
  const int first = lane & ~(width - 1);
  const int step = operand & (kWarpLanes - 1);
  switch (mode) {
    case ShuffleMode::kIndex:
      return first + (step & (width - 1));
    case ShuffleMode::kXor:  // May reach earlier segments but not later ones.
      return (lane ^ step) < first + width ? lane ^ step : lane;
    case ShuffleMode::kUp:
      return lane - step >= first ? lane - step : lane;
    case ShuffleMode::kDown:
      return lane + step < first + width ? lane + step : lane;
  }
  return lane;
}

// A row covers four of the 32 banks, so eight rows take one pass only if they
// lie in eight different 16-byte columns. Equal addresses are broadcast.
int ExtraPasses(const uint16_t* const (&rows)[8]) {
  int in_column[8] = {};
  for (int i = 0; i < 8; ++i) {
    if (std::find(rows, rows + i, rows[i]) != rows + i) continue;
    ++in_column[reinterpret_cast<uintptr_t>(rows[i]) / 16 % 8];
  }
  return *std::max_element(in_column, in_column + 8) - 1;
}

// Lanes 8i to 8i + 7 address the rows of matrix i, which fills register i.
template <bool kTransposed>
void CompleteMatrixLoad(void* const* operands, uint32_t /*mask*/) {
  for (int matrix = 0; matrix < 4; ++matrix) {
    const uint16_t* rows[8];
    uint16_t elements[8][8];
    for (int i = 0; i < 8; ++i) {
      rows[i] = OperandsOf<MatrixLoadOperands>(operands, 8 * matrix + i).row;
      std::memcpy(elements[i], rows[i], sizeof(elements[i]));
    }
    for (int lane = 0; lane < kWarpLanes; ++lane) {
      const int group = lane / 4;
      const int pair = 2 * (lane % 4);
      const uint32_t low =
          kTransposed ? elements[pair][group] : elements[group][pair];
      const uint32_t high =
          kTransposed ? elements[pair + 1][group] : elements[group][pair + 1];
      OperandsOf<MatrixLoadOperands>(operands, lane).registers[matrix] =
          low | high << 16;
    }
    if (running.traffic != nullptr) {
      running.traffic->bank_conflicts += ExtraPasses(rows);
    }
  }
  if (running.traffic != nullptr) ++running.traffic->matrix_loads;
}

// With pair = 2 * member:
//   a[i] holds A(group + 8 * (i % 2), pair + 8 * (i / 2)) and the next column
//   b[i] holds B(pair + 8 * i, group) and the next row
//   d[i] is D(group + 8 * (i / 2), pair + i % 2)
template <bool kBf16>
void CompleteMma(void* const* operands, uint32_t /*mask*/) {
  const float* f16_values = kBf16 ? nullptr : F16Values();
  const auto widen = [&](uint16_t bits) {
    return kBf16 ? Bf16ToFloat(bits) : f16_values[bits];
  };
  float a[16 * 16];  // [k, m]
  float b[8 * 16];   // [n, k]
  float d[8 * 16];   // [n, m]
  const auto d_index = [](int lane, int i) {
    return (2 * (lane % 4) + i % 2) * 16 + lane / 4 + 8 * (i / 2);
  };
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    const auto& own = OperandsOf<MmaOperands>(operands, lane);
    const int group = lane / 4;
    const int pair = 2 * (lane % 4);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const int at = (pair + 8 * (i / 2)) * 16 + group + 8 * (i % 2);
      a[at] = widen(own.a[i]);
      a[at + 16] = widen(own.a[i] >> 16);
      d[d_index(lane, i)] = own.d[i];
    }
    for (int i = 0; i < 2; ++i) {
      b[group * 16 + pair + 8 * i] = widen(own.b[i]);
      b[group * 16 + pair + 8 * i + 1] = widen(own.b[i] >> 16);
    }
  }
  for (int n = 0; n < 8; n += kTileColumns) {
    AddTileProduct(a, b + n * 16, 16, d + n * 16);
  }
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    float* own = OperandsOf<MmaOperands>(operands, lane).d;
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) own[i] = d[d_index(lane, i)];
  }
  ++State().microseconds;
  if (running.traffic != nullptr) ++running.traffic->mmas;
}

}  // namespace

void WarpBarrier(uint32_t mask) {
  static constexpr WarpOperation kBarrier{"__syncwarp",
                                          [](void* const*, uint32_t) {}};
  MeetLanes(kBarrier, mask, nullptr);
}

uint32_t WarpBallot(uint32_t mask, bool predicate) {
  static constexpr WarpOperation kVote{"a vote", CompleteVote};
  VoteOperands operands{.predicate = predicate};
  MeetLanes(kVote, mask, &operands);
  return operands.ballot;
}

uint64_t WarpShuffle(uint32_t mask, uint64_t bits, ShuffleMode mode,
                     int operand, int width) {
  static constexpr WarpOperation kShuffles[] = {
      {"__shfl_sync", CompleteShuffle},
      {"__shfl_xor_sync", CompleteShuffle},
      {"__shfl_up_sync", CompleteShuffle},
      {"__shfl_down_sync", CompleteShuffle}};
  if (width < 1 || width > kWarpLanes || (width & (width - 1)) != 0) {
    FaultKernel(cudaErrorIllegalInstruction,
                Printed("a shuffle cannot have width %d", width));
  }
  ShuffleOperands operands{
      .offered = bits,
      .source_lane = SourceLane(running.thread->lane, mode, operand, width)};
  MeetLanes(kShuffles[static_cast<int>(mode)], mask, &operands);
  return operands.received;
}

void WarpLoadMatrices(uint32_t* registers, const void* shared_row,
                      bool transposed) {
  static constexpr WarpOperation kLoads[] = {
      {"ldmatrix", CompleteMatrixLoad<false>},
      {"ldmatrix.trans", CompleteMatrixLoad<true>}};
  CheckSharedChunk(shared_row, "ldmatrix");
  MatrixLoadOperands operands{registers,
                              static_cast<const uint16_t*>(shared_row)};
  MeetLanes(kLoads[transposed], kAllLanes, &operands);
}

void WarpMma(float* d, const uint32_t* a, uint32_t b0, uint32_t b1, bool bf16) {
  static constexpr WarpOperation kMmas[] = {{"mma.f16", CompleteMma<false>},
                                            {"mma.bf16", CompleteMma<true>}};
  MmaOperands operands{d, a, {b0, b1}};
  MeetLanes(kMmas[bf16], kAllLanes, &operands);
}

}  // namespace lockstep::harness
