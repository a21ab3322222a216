// How each attention kernel on Tensor Cores cuts up its work. The kernels and
// the replay of their schedules both read it.
#pragma once

#include <cstdint>

namespace lockstep::cuda {

// A block keeps a tile of one of them, and the other streams past it.
enum class ResidentSide : uint8_t { kQueries, kKeys };

struct AttentionTiling {
  ResidentSide resident;
  int rows;  // The tokens of a resident tile.
  int step;  // The tokens that stream past it at a time.
  // How many tiles a multiprocessor of an H100 works on at once.
  int tiles_at_once;
  // Whether each tile of keys may wait for the one before it in its sequence,
  // and so must be taken after it.
  bool in_order = false;
};

// The functions below take it as `d`.
constexpr int PaddedHeadSize(int64_t head_size) {
  return head_size > 128 ? 256 : head_size > 64 ? 128 : 64;
}

// A thread's registers hold d_k and d_v for at most 128 columns, so wider heads
// are cut into slices, each of which computes the scores again.
constexpr int KeyGradientSlices(int d) { return d == 256 ? 2 : 1; }

// Forward and d_q. Heads of 256 leave registers and shared memory for less.
constexpr AttentionTiling HopperQueryTiling(int d) {
  return {ResidentSide::kQueries, 128, d == 256 ? 64 : 128, 1};
}
constexpr AttentionTiling HopperKeyTiling(int d) {
  return {ResidentSide::kKeys, 128 / KeyGradientSlices(d), d == 64 ? 128 : 64,
          1};
}

// All three gradients in one kernel. Heads of 256 leave no shared memory for
// d_q's sums.
inline constexpr int kMostFusedHeadSize = 128;
constexpr AttentionTiling HopperFusedTiling(int d) {
  AttentionTiling tiling = HopperKeyTiling(d);
  tiling.in_order = true;
  return tiling;
}
// How many tiles of keys before the one at `first` meet a step of queries, of
// which the first sees the keys from `first_key` on.
constexpr int EarlierKeyTiles(const AttentionTiling& tiling, int first,
                              int first_key) {
  return first / tiling.rows - first_key / tiling.rows;
}

// With two 16-row tiles a warp, each operand read from shared memory feeds four
// Tensor Core instructions; with one, shared memory would set the pace. Heads
// of 256 leave registers for only one.
constexpr AttentionTiling FlashForwardTiling(int d) {
  return {ResidentSide::kQueries, d == 256 ? 64 : 128, d == 64 ? 64 : 32, 2};
}
// These are the largest whose sums fit the registers.
constexpr AttentionTiling FlashQueryGradientTiling(int d) {
  return {ResidentSide::kQueries, d == 64 ? 128 : 64, d == 128 ? 64 : 32, 2};
}
// Each slice takes a block.
constexpr AttentionTiling FlashKeyGradientTiling(int d) {
  return {ResidentSide::kKeys, 64, 4096 / d, 2 / KeyGradientSlices(d)};
}

// For heads over 256, whose columns are shared out among a block's warps.
inline constexpr AttentionTiling kWideForwardTiling{ResidentSide::kQueries, 64,
                                                    16, 1};
inline constexpr AttentionTiling kWideQueryGradientTiling{
    ResidentSide::kQueries, 32, 16, 1};
inline constexpr AttentionTiling kWideKeyGradientTiling{ResidentSide::kKeys, 32,
                                                        16, 1};

}  // namespace lockstep::cuda
