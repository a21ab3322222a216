// Holds the emulator and the Hopper kernels' tiles each to CUTLASS, so that the
// two cannot share a misreading of NVIDIA's layouts.
#include "base/fp8.h"
#include "base/random.h"
#include "kernels/cuda/matmul/hopper_mainloop.h"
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

  void RunWarpgroup(const Body& body,
                    int64_t shared_bytes = sizeof(TileAndBarrier)) {
    ASSERT_EQ(
        Launch(static_cast<CudaStream&>(tensors_.stream()).queue(), CallBody,
               {.threads = 128, .shared_bytes = shared_bytes}, &body),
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

TEST_F(CutlassLayouts, TheirTransposedLeftOperandMultipliesAsOursDoes) {
  int matches = 0;
  RunWarpgroup([&](TileAndBarrier& shared, int thread) {
    FillAsCutlassWould(shared, thread);
    for (const uint64_t a :
         {theirs::NarrowMnMajorDescriptor(32, 64) + kTileAddress,
          shared.tile.MnMajor(32, 64)}) {
      float d[32] = {};
      WgmmaFence();
      WgmmaFromShared<__nv_bfloat16, 64, true, true>(
          d, a, shared.tile.MnMajor(80, 0), /*accumulate=*/false);
      WgmmaCommit();
      WgmmaWait<0>();
      for (int i = 0; i < 32; ++i) {
        const auto [m, n] = theirs::PlaceOfSum(thread, i);
        float want = 0;
        for (int k = 0; k < 16; ++k)
          want += TileValue(32 + k, 64 + m) * TileValue(80 + k, n);
        matches += d[i] == want;
      }
    }
  });
  EXPECT_EQ(matches, 2 * 64 * 64);
}

template <bool kMnMajor>
MatMulStage<kMnMajor>& StageIn(TileAndBarrier& shared) {
  static_assert(sizeof(MatMulStage<kMnMajor>) == sizeof(OurTile));
  return reinterpret_cast<MatMulStage<kMnMajor>&>(shared.tile);
}

TEST_F(CutlassLayouts, TheMatMulsDescriptorsAndRowsAreTheirs) {
  RunWarpgroup([&](TileAndBarrier& shared, int thread) {
    TileSums sums;
    for (int r = 0; r < TileSums::kOwnRows; ++r) {
      const int half = r % 2;
      const auto [row, col] = theirs::PlaceOfSum(
          thread,
          static_cast<int>(&sums(r, 0) - sums.halves[half].tiles[0][0]));
      EXPECT_EQ(TileSums::Row(r), row / 8 * 16 + half * 8 + row % 8);
    }
    constexpr uint64_t kAddressOfB = kTileAddress + sizeof(OurTile) / 2 / 16;
    for (int k = 0; k < kBoxSide && thread == 0; k += 16) {
      for (const int half : {0, 1})
        EXPECT_EQ(StageIn<false>(shared).A(half, k),
                  theirs::InterleavedDescriptor(half, k) + kTileAddress);
      EXPECT_EQ(StageIn<false>(shared).B(k),
                theirs::KMajorDescriptor(0, k) + kAddressOfB);
      EXPECT_EQ(StageIn<false>(shared).B(k),
                theirs::Fp8Descriptor(k) + kAddressOfB);
      EXPECT_EQ(StageIn<true>(shared).B(k),
                theirs::ShallowMnMajorDescriptor(k) + kAddressOfB);
    }
  });
}

TEST_F(CutlassLayouts, TheMatMulsOperandsAreFetchedIntoTheirLayouts) {
  const auto filled = [&](DType dtype, int rows, int cols) {
    return tensors_.Fill(tensors_.New(dtype, rows, cols),
                         [&](int i) { return TileValue(i / cols, i % cols); });
  };
  // The bytes of `a` and of `b` once the first step has landed.
  const auto fetched = [&]<typename Left>(Left /*type*/, MatMul op) {
    using Mainloop = MatMulMainloop<Left, /*kForward=*/false>;
    op.epilogue = MatMul::Epilogue::kGatedGradient;
    MatMulOperands operands;
    EXPECT_EQ(operands.Describe(op, {}), cudaSuccess);
    std::vector<uint8_t> bytes;
    RunWarpgroup(
        [&](TileAndBarrier& shared, int thread) {
          Mainloop mainloop(operands);
          if (thread > 0) return;
          mainloop.Produce({}, 0);
          const auto* stage = reinterpret_cast<const uint8_t*>(
              &reinterpret_cast<Mainloop::Shared&>(shared).ring.Acquire(0));
          bytes.assign(stage, stage + Mainloop::Stage::kBytes);
        },
        sizeof(typename Mainloop::Shared));
    return bytes;
  };
  const Tensor in_fp8 = filled(DType::kE4M3, kSide, kSide);
  const std::vector<uint8_t> narrow =
      fetched(__nv_fp8_e5m2(), {.a = in_fp8, .b = in_fp8});
  const std::vector<uint8_t> wide =
      fetched(__nv_bfloat16(), {.a = filled(DType::kBF16, kSide, kBoxSide),
                                .b = filled(DType::kBF16, kBoxSide, kSide)});
  const uint8_t* wide_b = &wide.at(wide.size() / 2);
  int mismatches = 0;
  for (int row = 0; row < kSide; ++row) {
    for (int col = 0; col < kSide; ++col) {
      const float want = TileValue(row, col);
      for (const size_t operand : {size_t{0}, narrow.size() / 2})
        mismatches += E4m3ToFloat(narrow.at(
                          operand + theirs::OffsetInFp8Tile(row, col))) != want;
      if (row < kBoxSide)
        mismatches +=
            LoadElement(wide_b + theirs::OffsetInShallowTile(row, col),
                        DType::kBF16, 0) != want;
      if (col < kBoxSide)
        mismatches += LoadElement(wide.data(), DType::kBF16,
                                  theirs::OffsetInTile(row, col)) != want;
    }
  }
  EXPECT_EQ(mismatches, 0);
}

TEST_F(CutlassLayouts, TheEmulatorMultipliesTheirOperandsInFp8) {
  // Small whole numbers have the same values in both formats.
  constexpr uint64_t kSecondTile = kSide * kSide;
  int matches = 0;
  RunWarpgroup([&](TileAndBarrier& shared, int thread) {
    auto* bytes = reinterpret_cast<uint8_t*>(&shared.tile);
    for (int col = 0; col < kSide; ++col) {
      const int at = theirs::OffsetInFp8Tile(thread, col);
      bytes[at] = FloatToE5m2(TileValue(thread, col));
      bytes[kSecondTile + at] = FloatToE4m3(TileValue(thread, col));
    }
    __syncthreads();
    float d[64] = {};
    WgmmaFence();
    WgmmaInFp8<__nv_fp8_e5m2>(
        d, theirs::InterleavedDescriptor(1, 48) + kTileAddress,
        theirs::Fp8Descriptor(16) + kTileAddress + kSecondTile / 16,
        /*accumulate=*/false);
    WgmmaCommit();
    WgmmaWait<0>();
    for (int i = 0; i < 64; ++i) {
      const auto [m, n] = theirs::PlaceOfSum(thread, i);
      float want = 0;
      for (int k = 0; k < 32; ++k)
        want +=
            TileValue(m / 8 * 16 + 8 + m % 8, 96 + k) * TileValue(n, 32 + k);
      matches += d[i] == want;
    }
  });
  EXPECT_EQ(matches, 64 * kSide);
}

}  // namespace
}  // namespace lockstep::cuda
