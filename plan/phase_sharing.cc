#include "plan/phase_sharing.h"

#include <algorithm>
#include <functional>
#include <vector>

namespace lockstep {

// First fit. Those that can share with none go first, so as to leave no gaps,
// and then the largest.
int64_t PlaceByPhases(std::span<PhasedBlock> blocks) {
  unsigned all_phases = 0;
  std::vector<PhasedBlock*> order;
  for (PhasedBlock& block : blocks) {
    all_phases |= block.phases;
    order.push_back(&block);
  }
  std::ranges::stable_sort(order, std::greater(), [&](const PhasedBlock* one) {
    return one->phases == all_phases ? INT64_MAX : one->bytes;
  });
  int64_t end = 0;
  std::vector<const PhasedBlock*> placed;  // By offset.
  for (PhasedBlock* block : order) {
    block->offset = 0;
    for (const PhasedBlock* other : placed) {
      if ((other->phases & block->phases) != 0 &&
          other->offset < block->offset + block->bytes)
        block->offset = std::max(block->offset, other->offset + other->bytes);
    }
    placed.insert(std::ranges::upper_bound(placed, block->offset, {},
                                           &PhasedBlock::offset),
                  block);
    end = std::max(end, block->offset + block->bytes);
  }
  return end;
}

}  // namespace lockstep
