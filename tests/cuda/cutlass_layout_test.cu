// Holds the emulator and the Hopper kernels' tiles each to CUTLASS, so that the
// two cannot share a misreading of NVIDIA's layouts.
#include "base/half.h"
#include "base/random.h"
#include "kernels/cuda/attention/hopper_tiles.h"
#include "tests/cuda/cutlass_layouts.h"
#include "tests/cuda/emulated_gpu.h"

namespace lockstep::cuda {
namespace {

namespace theirs = cutlass_layouts;
using theirs::kSide;
using OurTile = SwizzledTile<__nv_bfloat16, kSide, kSide>;

struct TileAndBarrier {
  OurTile tile;
  Barrier landed;
};

// Small whole numbers, so that every sum is exact.
float TileValue(int row, int col) {
  return static_cast<float>(static_cast<int>(Mix(row * kSide + col) % 15) - 7);
}

// Runs `body` as each thread of one warpgroup.
class CutlassLayouts : public testing::Test {
 protected:
  using Body = std::function<void(TileAndBarrier&, int thread)>;

  static void CallBody(const Body* body) {
    (*body)(*reinterpret_cast<TileAndBarrier*>(SharedMemory()),
            static_cast<int>(threadIdx.x));
  }

  void RunWarpgroup(const Body& body) {
    ASSERT_EQ(
        Launch(static_cast<CudaStream&>(tensors_.stream()).queue(), CallBody,
               {.threads = 128, .shared_bytes = sizeof(TileAndBarrier)}, &body),
        cudaSuccess);
    EXPECT_OK(tensors_.stream().Synchronize());
  }

  static uint16_t& ElementAt(TileAndBarrier& shared, int row, int col) {
    return reinterpret_cast<uint16_t*>(
        &shared.tile)[theirs::OffsetInTile(row, col)];
  }

  static void FillAsCutlassWould(TileAndBarrier& shared, int thread) {
    for (int col = 0; col < kSide; ++col)
      ElementAt(shared, thread, col) = FloatToBf16(TileValue(thread, col));
    __syncthreads();
  }

  static constexpr uint64_t kTileAddress = harness::kFirstSharedAddress / 16;

  std::unique_ptr<CudaDevice> gpu_ = EmulatedGpu();
  DeviceTensors tensors_{*gpu_};
};

TEST_F(CutlassLayouts, OurTilesAreFetchedIntoTheirLayout) {
  const Tensor matrix =
      tensors_.Fill(tensors_.New(DType::kBF16, kSide, kSide),
                    [](int i) { return TileValue(i / kSide, i % kSide); });
  CUtensorMap map;
  ASSERT_EQ(MapHeads(matrix, kSide, map), cudaSuccess);
  int matches = 0;
  RunWarpgroup([&](TileAndBarrier& shared, int thread) {
    if (thread == 0) {
      InitBarrier(shared.landed, 1);
      ArriveExpecting(shared.landed, OurTile::kBytes);
      shared.tile.Fetch(map, 0, 0, shared.landed);
    }
    __syncthreads();
    WaitForPhase(shared.landed, 0);
    for (int col = 0; col < kSide; ++col)
      matches +=
          Bf16ToFloat(ElementAt(shared, thread, col)) == TileValue(thread, col);
  });
  EXPECT_EQ(matches, kSide * kSide);
}

TEST_F(CutlassLayouts, OurDescriptorsAndFragmentsAreTheirs) {
  RunWarpgroup([&](TileAndBarrier& shared, int thread) {
    WarpgroupSums<kSide> sums;
    sums.ForEach([&](int r, int c, float& sum) {
      const auto [row, col] =
          theirs::PlaceOfSum(thread, static_cast<int>(&sum - sums.tiles[0][0]));
      EXPECT_EQ(row, thread / 32 * 16 + sums.Row(r));
      EXPECT_EQ(col, sums.Col(c));
    });
    for (int k = 0; k < kSide && thread == 0; k += 16) {
      for (const int row : {0, 64})
        EXPECT_EQ(shared.tile.KMajor(row, k),
                  theirs::KMajorDescriptor(row, k) + kTileAddress);
      EXPECT_EQ(shared.tile.MnMajor(k, 0),
                theirs::MnMajorDescriptor(k, 0) + kTileAddress);
    }
  });
}

TEST_F(CutlassLayouts, TheEmulatorMultipliesTheirOperandsInSharedMemory) {
  const uint64_t a = theirs::KMajorDescriptor(64, 80) + kTileAddress;
  const uint64_t b = theirs::KMajorDescriptor(0, 16) + kTileAddress;
  int matches = 0;
  RunWarpgroup([&](TileAndBarrier& shared, int thread) {
    FillAsCutlassWould(shared, thread);
    float d[64] = {};
    WgmmaFence();
    WgmmaFromShared<__nv_bfloat16, kSide>(d, a, b, /*accumulate=*/false);
    WgmmaCommit();
    WgmmaWait<0>();
    for (int i = 0; i < 64; ++i) {
      const auto [m, n] = theirs::PlaceOfSum(thread, i);
      float want = 0;
      for (int k = 0; k < 16; ++k)
        want += TileValue(64 + m, 80 + k) * TileValue(n, 16 + k);
      matches += d[i] == want;
    }
  });
  EXPECT_EQ(matches, 64 * kSide);
}

TEST_F(CutlassLayouts,
       TheEmulatorMultipliesTheirRegistersByATransposedOperand) {
  const uint64_t b = theirs::MnMajorDescriptor(48, 0) + kTileAddress;
  int matches = 0;
  RunWarpgroup([&](TileAndBarrier& shared, int thread) {
    FillAsCutlassWould(shared, thread);
    uint32_t a[4] = {};
    for (int i = 0; i < 8; ++i) {
      const auto [m, k] = theirs::PlaceInLeftOperand(thread, i);
      a[i / 2] |= uint32_t{FloatToBf16(TileValue(m, k))} << i % 2 * 16;
    }
    float d[64] = {};
    WgmmaFence();
    WgmmaFromRegisters<__nv_bfloat16, kSide>(d, a, b);
    WgmmaCommit();
    WgmmaWait<0>();
    for (int i = 0; i < 64; ++i) {
      const auto [m, n] = theirs::PlaceOfSum(thread, i);
      float want = 0;
      for (int k = 0; k < 16; ++k)
        want += TileValue(m, k) * TileValue(48 + k, n);
      matches += d[i] == want;
    }
  });
  EXPECT_EQ(matches, 64 * kSide);
}

}  // namespace
}  // namespace lockstep::cuda
