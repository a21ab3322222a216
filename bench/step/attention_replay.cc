#include "bench/step/attention_replay.h"

#include "bench/step/packed_positions.h"

namespace lockstep {
namespace {

using NamedTiling = std::pair<const char*, cuda::AttentionTiling>;

std::vector<BlockLoads> ReplayKernels(const std::vector<NamedTiling>& kernels,
                                      const AttentionForward& op,
                                      int64_t mean_document, uint64_t seed,
                                      const cuda::Queue& queue) {
  const std::vector<int32_t> positions = PackedPositions(
      op.q.rows / op.sequence_length, op.sequence_length, mean_document, seed);
  std::vector<BlockLoads> replays;
  for (const auto& [name, tiling] : kernels) {
    std::vector<int64_t> loads(
        (queue.multiprocessors - queue.reserved_multiprocessors) *
        tiling.tiles_at_once);
    // A heap, with the least load first.
    for (const cuda::Piece& piece :
         ReplayPieces({op, tiling, queue}, positions)) {
      std::ranges::pop_heap(loads, std::greater());
      loads.back() +=
          piece.query_heads * CeilDiv(piece.end - piece.begin, tiling.step);
      std::ranges::push_heap(loads, std::greater());
    }
    replays.push_back({name, std::move(loads)});
  }
  return replays;
}

}  // namespace

std::vector<cuda::Piece> ReplayPieces(const cuda::Schedule& schedule,
                                      std::span<const int32_t> positions) {
  std::vector<cuda::TilePart> list(schedule.entries());
  std::vector<cuda::TileCost> costs(cuda::Schedule::kMostRangeTiles);
  for (int range = 0; range < schedule.ranges(); ++range) {
    schedule.Plan(
        range, costs.data(),
        [](int count, auto function) {
          for (int i = 0; i < count; ++i) function(i);
        },
        [&](int token) { return positions[token]; },
        [&](int place, const cuda::TilePart& part) { list.at(place) = part; });
  }
  std::vector<cuda::Piece> pieces;
  while (true) {
    const cuda::Piece piece = schedule.PieceAt(
        pieces.size(), [&](uint32_t entry) { return list.at(entry); });
    if (!piece.exists()) return pieces;
    pieces.push_back(piece);
  }
}

std::vector<BlockLoads> ReplayAttention(const AttentionForward& op,
                                        int64_t mean_document, uint64_t seed,
                                        const cuda::Queue& queue) {
  if (op.head_size > cuda::kMostFlashHeadSize)
    return ReplayKernels({{"wide attention forward", cuda::kWideForwardTiling}},
                         op, mean_document, seed, queue);
  const int d = cuda::PaddedHeadSize(op.head_size);
  return ReplayKernels(
      {{"hopper attention forward", cuda::HopperQueryTiling(d)},
       {"builtin attention forward", cuda::FlashForwardTiling(d)}},
      op, mean_document, seed, queue);
}

std::vector<BlockLoads> ReplayAttention(const AttentionBackward& op,
                                        int64_t mean_document, uint64_t seed,
                                        const cuda::Queue& queue) {
  if (op.forward.head_size > cuda::kMostFlashHeadSize)
    return ReplayKernels(
        {{"wide attention dQ", cuda::kWideQueryGradientTiling},
         {"wide attention dK, dV", cuda::kWideKeyGradientTiling}},
        op.forward, mean_document, seed, queue);
  const int d = cuda::PaddedHeadSize(op.forward.head_size);
  std::vector<NamedTiling> kernels = {
      {"hopper attention dQ", cuda::HopperQueryTiling(d)},
      {"hopper attention dK, dV", cuda::HopperKeyTiling(d)},
      {"builtin attention dQ", cuda::FlashQueryGradientTiling(d)},
      {"builtin attention dK, dV", cuda::FlashKeyGradientTiling(d)}};
  if (d <= cuda::kMostFusedHeadSize)
    kernels.emplace_back("hopper_fused attention", cuda::HopperFusedTiling(d));
  return ReplayKernels(kernels, op.forward, mean_document, seed, queue);
}

}  // namespace lockstep
