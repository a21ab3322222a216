// Runs the attention kernels' own scheduling code on the host.
#pragma once

#include <span>
#include <vector>

#include "bench/step/block_loads.h"
#include "kernels/cuda/attention/schedule.h"

namespace lockstep {

// In the order in which blocks take them.
std::vector<cuda::Piece> ReplayPieces(const cuda::Schedule& schedule,
                                      std::span<const int32_t> positions);

// The op's kernels in each of our engines, on PackedPositions of that mean and
// seed. Each piece goes to the block that is free first, and costs the tiles
// that stream past it; waits for a turn to add to d_q are not modelled. Only
// the op's shape is used.
std::vector<BlockLoads> ReplayAttention(const AttentionForward& op,
                                        int64_t mean_document, uint64_t seed,
                                        const cuda::Queue& queue);
std::vector<BlockLoads> ReplayAttention(const AttentionBackward& op,
                                        int64_t mean_document, uint64_t seed,
                                        const cuda::Queue& queue);

}  // namespace lockstep
