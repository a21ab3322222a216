#include "kernels/dropout_mask.h"

#include <gtest/gtest.h>

#include <cmath>

namespace lockstep {
namespace {

struct MaskPlace {
  uint64_t layer_seed = 77;
  int64_t expert = 0;
  int64_t module = 0;
  int64_t next_token = 0;
  int64_t next_col = 0;
};

// Two masks that are independent drop the same element at the rate's square.
TEST(DropoutMask, HasItsRateAndIsIndependentOfItsNeighbours) {
  constexpr int64_t kSide = 400;
  Random random(1);
  std::vector<uint32_t> keys(kSide + 1);
  for (uint32_t& key : keys) key = static_cast<uint32_t>(random.Bits());
  for (const float rate : {0.05F, 0.5F}) {
    const auto expect_shared_drops = [&](const MaskPlace& other, double want) {
      const auto drops = [&](const MaskPlace& at, int64_t i) {
        return !DropoutMask{
            keys[i / kSide + at.next_token] ^
                DropoutModuleKey(at.layer_seed, at.expert, at.module),
            DropoutThreshold(rate)}
                    .Keeps(i % kSide + at.next_col);
      };
      double shared = 0;
      for (int64_t i = 0; i < kSide * kSide; ++i)
        shared += drops({}, i) && drops(other, i) ? 1 : 0;
      EXPECT_NEAR(shared / (kSide * kSide), want, 4 * std::sqrt(want) / kSide);
    };
    expect_shared_drops({}, rate);
    for (const MaskPlace& other : {MaskPlace{.layer_seed = 9000},
                                   {.expert = 1},
                                   {.module = 1},
                                   {.module = 2},
                                   {.next_token = 1},
                                   {.next_col = 1},
                                   {.next_col = 2}})
      expect_shared_drops(other, rate * rate);
  }
}

}  // namespace
}  // namespace lockstep
