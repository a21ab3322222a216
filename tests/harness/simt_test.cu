#include <cmath>
#include <numeric>
#include <set>
#include <vector>

#include "base/half.h"
#include "base/random.h"
#include "tests/harness/harness_fixture.h"

namespace lockstep::harness {
namespace {

using cuda::Load;
using cuda::Store;

constexpr unsigned kFullMask = ~0U;

struct Shape {
  dim3 grid = 1;
  dim3 block = 32;
  size_t shared_bytes = 0;
};

template <typename T>
__device__ T* SharedAs() {
  return reinterpret_cast<T*>(cuda::SharedMemory());
}

class SimtTest : public HarnessTest {
 protected:
  template <typename... Parameters, typename... Arguments>
  cudaError_t Launch(Shape shape, void (*kernel)(Parameters...),
                     Arguments... arguments) {
    const cudaLaunchConfig_t config{shape.grid, shape.block, shape.shared_bytes,
                                    stream_};
    return cudaLaunchKernelEx(&config, kernel, arguments...);
  }

  template <typename... Arguments>
  cudaError_t Run(Shape shape, Arguments... arguments) {
    const cudaError_t error = Launch(shape, arguments...);
    return error != cudaSuccess ? error : cudaStreamSynchronize(stream_);
  }

  // On how many seeds `kernel(input, output, planted)` fails to reverse 1..n.
  int WrongReversals(void (*kernel)(const int*, int*, bool), int threads, int n,
                     bool planted) {
    std::vector<int> values(n);
    std::iota(values.begin(), values.end(), 1);
    const int* input = Upload(values, stream_);
    const std::vector<int> want(values.rbegin(), values.rend());
    int wrong = 0;
    for (int seed = 0; seed < kSeeds; ++seed) {
      SetSeed(seed);
      int* output = NewOnDevice<int>(n);
      EXPECT_CUDA(Run({1, dim3(threads), n * sizeof(int)}, kernel, input,
                      output, planted));
      wrong += Download(output, n, stream_) != want;
    }
    return wrong;
  }
};

__global__ void __launch_bounds__(64) NumberThreads(int* out) {
  const int block =
      (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const int thread =
      (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  const int index = block * blockDim.x * blockDim.y * blockDim.z + thread;
  __syncthreads();
  Store(out + index, index);
}

TEST_F(SimtTest, RunsEveryThreadOfAThreeDimensionalGrid) {
  std::vector<int> want(24 * 42);
  std::iota(want.begin(), want.end(), 0);
  int* out = NewOnDevice<int>(want.size());
  ASSERT_CUDA(Run({{2, 3, 4}, {7, 3, 2}}, NumberThreads, out));
  EXPECT_EQ(Download(out, want.size(), stream_), want);
}

__global__ void LastWriterWins(int* out) {
  Store<int>(out, blockIdx.x * blockDim.x + threadIdx.x);
}

TEST_F(SimtTest, TheSeedFixesTheOrderOfBlocksWarpsAndLanes) {
  int* out = NewOnDevice<int>(1);
  const auto winner = [&](int seed) {
    SetSeed(seed);
    EXPECT_CUDA(Run({4, 128}, LastWriterWins, out));
    return Download(out, 1, stream_)[0];
  };
  std::set<int> blocks, warps, lanes;
  for (int seed = 0; seed < 40; ++seed) {
    const int thread = winner(seed);
    EXPECT_EQ(winner(seed), thread);
    blocks.insert(thread / 128);
    warps.insert(thread / 32 % 4);
    lanes.insert(thread % 32);
  }
  EXPECT_EQ(blocks.size(), 4);
  EXPECT_EQ(warps.size(), 4);
  EXPECT_GT(lanes.size(), 12);
}

__global__ void ReverseInBlock(const int* in, int* out, bool planted) {
  SharedAs<int>()[threadIdx.x] = Load(in + threadIdx.x);
  if (!planted) __syncthreads();
  Store(out + threadIdx.x, SharedAs<int>()[blockDim.x - 1 - threadIdx.x]);
}

__global__ void ReverseThenReuse(const int* in, int* out, bool planted) {
  SharedAs<int>()[threadIdx.x] = Load(in + threadIdx.x);
  __syncthreads();
  Store(out + threadIdx.x, SharedAs<int>()[blockDim.x - 1 - threadIdx.x]);
  if (planted)
    __syncwarp();
  else
    __syncthreads();
  SharedAs<int>()[threadIdx.x] = 0;
}

__global__ void ReverseInWarp(const int* in, int* out, bool planted) {
  SharedAs<int>()[threadIdx.x] = Load(in + threadIdx.x);
  if (!planted) __syncwarp();
  Store(out + threadIdx.x, SharedAs<int>()[31 - threadIdx.x]);
}

// Two groups of copies; the fault is to leave the second pending.
__global__ void ReverseThroughCopies(const int* in, int* out, bool planted) {
  for (const int first : {0, 128}) {
    const int i = first + 4 * threadIdx.x;
    cuda::CopyAsync(SharedAs<int>() + i, in + i, true);
    cuda::CommitCopies();
  }
  if (planted)
    cuda::WaitCopies<1>();
  else
    cuda::WaitCopies<0>();
  __syncthreads();
  for (int i = threadIdx.x; i < 256; i += 32) {
    Store(out + i, SharedAs<int>()[255 - i]);
  }
}

TEST_F(SimtTest, ADroppedBarrierShowsOnEverySeed) {
  EXPECT_EQ(WrongReversals(ReverseInBlock, 64, 64, false), 0);
  EXPECT_EQ(WrongReversals(ReverseInBlock, 64, 64, true), kSeeds);
}

TEST_F(SimtTest, ADroppedBarrierBeforeReuseShowsOnEverySeed) {
  EXPECT_EQ(WrongReversals(ReverseThenReuse, 64, 64, false), 0);
  EXPECT_EQ(WrongReversals(ReverseThenReuse, 64, 64, true), kSeeds);
}

TEST_F(SimtTest, ADroppedWarpBarrierShowsOnEverySeed) {
  EXPECT_EQ(WrongReversals(ReverseInWarp, 32, 32, false), 0);
  EXPECT_EQ(WrongReversals(ReverseInWarp, 32, 32, true), kSeeds);
}

TEST_F(SimtTest, AShortWaitForCopiesShowsOnEverySeed) {
  EXPECT_EQ(WrongReversals(ReverseThroughCopies, 32, 256, false), 0);
  EXPECT_EQ(WrongReversals(ReverseThroughCopies, 32, 256, true), kSeeds);
}

__global__ void WatchCopies(const int* in, int* out) {
  int* shared = SharedAs<int>();
  Store(out, shared[0]);
  shared[0] = 5;
  cuda::CopyAsync(shared, in, true);
  Store(out + 1, shared[0]);
  cuda::CommitCopies();
  cuda::CopyAsync(shared + 4, nullptr, false);
  cuda::WaitCopies<0>();
  Store(out + 2, shared[0]);
  Store(out + 3, shared[4]);  // Not yet committed.
  cuda::CommitCopies();
  cuda::WaitCopies<0>();
  Store(out + 4, shared[4]);
}

TEST_F(SimtTest, SharedMemoryIsPoisonedUntilACopyIsAwaited) {
  const int* in = Upload<int>({7, 7, 7, 7}, stream_);
  int* out = NewOnDevice<int>(5);
  ASSERT_CUDA(Run({2, 1, 32}, WatchCopies, in, out));
  EXPECT_EQ(Download(out, 5, stream_), std::vector({-1, -1, 7, -1, 0}));
}

__global__ void Exchange(int64_t* out) {
  const int lane = threadIdx.x;
  const int64_t wide = int64_t{lane} << 40;
  const unsigned half = lane < 16 ? 0xFFFF : 0xFFFF0000;
  const int64_t results[] = {
      __shfl_sync(kFullMask, wide, 11, 8) >> 40,
      __shfl_xor_sync(kFullMask, lane, 5),
      __shfl_up_sync(kFullMask, lane, 3, 16),
      static_cast<int>(__shfl_down_sync(kFullMask, 1.0F * lane, 3)),
      __shfl_xor_sync(half, lane, 1),
      __shfl_sync(half, lane, 2),
      __ballot_sync(half, lane % 2),
      __any_sync(half, lane == 3),
      __all_sync(half, lane != 3),
      __syncthreads_or(lane == 9),
      __syncthreads_or(0)};
  for (int i = 0; i < 11; ++i) Store(out + 11 * lane + i, results[i]);
}

TEST_F(SimtTest, ShufflesAndVotesFollowTheirWidthsAndMasks) {
  int64_t* out = NewOnDevice<int64_t>(32 * 11);
  ASSERT_CUDA(Run({}, Exchange, out));
  using Row = std::vector<int64_t>;
  EXPECT_EQ(Download(out + 11 * 4, 11, stream_),
            (Row{3, 1, 1, 7, 5, 2, 0xAAAA, 1, 0, 1, 0}));
  EXPECT_EQ(Download(out + 11 * 17, 11, stream_),
            (Row{19, 20, 17, 20, 16, -1, 0xAAAA0000, 0, 1, 1, 0}));
  EXPECT_EQ(Download(out + 11 * 30, 11, stream_),
            (Row{27, 27, 27, 30, 31, -1, 0xAAAA0000, 0, 1, 1, 0}));
}

TEST_F(SimtTest, DivergenceIsAFault) {
  EXPECT_REFUSED(Run(
                     {1, 64},
                     +[] {
                       if (threadIdx.x < 32) __syncthreads();
                     }),
                 cudaErrorLaunchFailure, "32 threads exited");
  const auto two_barriers = [] {
    if (threadIdx.x < 32) __syncthreads();
    if (threadIdx.x >= 32) __syncthreads();
  };
  EXPECT_REFUSED(Run({1, 64}, +two_barriers), cudaErrorLaunchFailure,
                 "diverged");
  EXPECT_REFUSED(Run(
                     {},
                     +[] {
                       if (threadIdx.x != 4) __syncwarp();
                     }),
                 cudaErrorIllegalInstruction, "lanes 0x00000010");
  EXPECT_REFUSED(Run(
                     {1, 48}, +[] { __shfl_xor_sync(kFullMask, 1, 1); }),
                 cudaErrorIllegalInstruction, "lanes 0xffff0000");
  EXPECT_REFUSED(Run(
                     {}, +[] { __syncwarp(1); }),
                 cudaErrorIllegalInstruction, "omits the calling lane");
  const auto two_operations = [] {
    if (threadIdx.x == 0)
      __syncwarp();
    else
      __ballot_sync(kFullMask, 1);
  };
  EXPECT_REFUSED(Run({}, +two_operations), cudaErrorIllegalInstruction,
                 "lanes diverged");
  EXPECT_REFUSED(Run(
                     {}, +[] { __shfl_sync(kFullMask, 1, 0, 3); }),
                 cudaErrorIllegalInstruction, "width 3");
  EXPECT_EQ(WrongReversals(ReverseInBlock, 64, 64, false), 0);
}

template <typename T>
__global__ void CopyStrided(const T* in, T* out, int stride) {
  Store(out + threadIdx.x, Load(in + threadIdx.x * stride));
}

TEST_F(SimtTest, ABadAccessIsStickyAndNamesTheKernel) {
  float* memory = NewOnDevice<float>(32);
  ASSERT_CUDA(Run({}, CopyStrided<float>, memory, memory, 1));
  EXPECT_EQ(Run({}, CopyStrided<float>, memory + 1, memory, 1),
            cudaErrorIllegalAddress);
  EXPECT_THAT(LastErrorText(), testing::ContainsRegex(
                                   "CopyStrided.*thread .31, 0, 0.*offset 128 "
                                   "in an allocation of 128"));
  EXPECT_EQ(cudaGetLastError(), cudaErrorIllegalAddress);
  EXPECT_EQ(cudaMalloc(&memory, 4), cudaErrorIllegalAddress);
}

TEST_F(SimtTest, ChecksEveryGlobalAccess) {
  float* memory = NewOnDevice<float>(256);
  const auto copy = CopyStrided<float>;
  EXPECT_REFUSED(Run({}, copy, memory, memory - 1, 1), cudaErrorIllegalAddress,
                 "bad store");
  EXPECT_REFUSED(
      Run({}, CopyStrided<float4>, reinterpret_cast<float4*>(memory + 2),
          reinterpret_cast<float4*>(memory), 1),
      cudaErrorMisalignedAddress, "misaligned load of 16");
  float on_stack = 0;
  EXPECT_REFUSED(Run({}, copy, &on_stack, memory, 0), cudaErrorIllegalAddress,
                 "neither device nor pinned");
  ASSERT_CUDA(cudaSetDevice(1));
  float* elsewhere = NewOnDevice<float>(32);
  EXPECT_REFUSED(Launch({}, copy, elsewhere, elsewhere, 1),
                 cudaErrorInvalidResourceHandle, "current device");
  ASSERT_CUDA(cudaSetDevice(0));
  EXPECT_REFUSED(Run({}, copy, elsewhere, memory, 1), cudaErrorIllegalAddress,
                 "another device");
  ASSERT_CUDA(cudaFree(memory));
  EXPECT_REFUSED(Run({}, copy, memory, memory, 1), cudaErrorIllegalAddress,
                 "freed");
}

__global__ void LoadOneRow(int offset) {
  uint32_t registers[4];
  cuda::LoadMatrices(registers, cuda::SharedMemory() + offset);
}

TEST_F(SimtTest, ChecksSharedMemory) {
  EXPECT_CUDA(Run({1, 32, 64}, LoadOneRow, 48));
  EXPECT_REFUSED(Run({1, 32, 64}, LoadOneRow, 64), cudaErrorIllegalAddress,
                 "outside 64");
  EXPECT_REFUSED(Run({1, 32, 64}, LoadOneRow, 8), cudaErrorMisalignedAddress,
                 "ldmatrix");
  const auto overrun = [] { SharedAs<int>()[threadIdx.x] = 0; };
#ifdef __SANITIZE_ADDRESS__
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(Run({1, 32, 124}, +overrun), "AddressSanitizer");
#else
  EXPECT_REFUSED(Run({1, 32, 124}, +overrun), cudaErrorIllegalAddress,
                 "wrote outside");
#endif
}

__global__ void DoNothing() {}

TEST_F(SimtTest, EnforcesLaunchLimits) {
  for (const Shape& shape :
       {Shape{0}, Shape{{1, 65536}}, Shape{1U << 31}, Shape{1, 1025},
        Shape{1, {32, 33}}, Shape{1, {1, 1, 65}}}) {
    EXPECT_REFUSED(Launch(shape, DoNothing), cudaErrorInvalidConfiguration,
                   "DoNothing");
  }
  EXPECT_CUDA(Run({1, 1024, 48 << 10}, DoNothing));
  EXPECT_REFUSED(Launch({1, 1, (48 << 10) + 1}, DoNothing),
                 cudaErrorInvalidValue, "allowed 49152");
  StartWith("LOCKSTEP_HARNESS_MACHINE", "capability=7.5");
  EXPECT_REFUSED(Launch({}, DoNothing), cudaErrorNoKernelImageForDevice,
                 "sm_80");
}

TEST_F(SimtTest, SharedMemoryOptInStopsAtTheArchitecturesLimit) {
  constexpr auto kAttribute = cudaFuncAttributeMaxDynamicSharedMemorySize;
  for (const auto& [capability, kib] : {std::pair("8.0", 163),
                                        {"8.6", 99},
                                        {"8.9", 99},
                                        {"9.0", 227},
                                        {"10.0", 227},
                                        {"12.0", 99}}) {
    StartWith("LOCKSTEP_HARNESS_MACHINE",
              std::string("capability=") + capability);
    const size_t bytes = kib << 10;
    EXPECT_REFUSED(cudaFuncSetAttribute(DoNothing, kAttribute, bytes + 1),
                   cudaErrorInvalidValue, "at most");
    ASSERT_CUDA(cudaFuncSetAttribute(DoNothing, kAttribute, bytes));
    EXPECT_CUDA(Run({1, 1, bytes}, DoNothing));
    cudaFuncAttributes attributes;
    ASSERT_CUDA(cudaFuncGetAttributes(&attributes, DoNothing));
    EXPECT_EQ(attributes.maxDynamicSharedSizeBytes, bytes);
  }
}

// d[16, 8] = a[16, 16] * b, all row-major; b is [k, n] or, if not, [n, k].
template <typename Half>
__global__ void MultiplyTiles(const uint16_t* a, const uint16_t* b, float* d,
                              bool b_is_k_by_n) {
  const int lane = threadIdx.x;
  uint16_t* a_tile = SharedAs<uint16_t>();
  uint16_t* b_tile = a_tile + 256;
  cuda::CopyAsync(a_tile + 8 * lane, a + 8 * lane, true);
  if (lane < 16) cuda::CopyAsync(b_tile + 8 * lane, b + 8 * lane, true);
  cuda::CommitCopies();
  cuda::WaitCopies<0>();
  __syncwarp();
  uint32_t a_fragment[4];
  uint32_t b_fragment[4];
  cuda::LoadMatrices(a_fragment, a_tile + lane % 16 * 16 + lane / 16 * 8);
  if (b_is_k_by_n) {
    cuda::LoadMatricesTransposed(b_fragment, b_tile + lane % 16 * 8);
  } else {
    cuda::LoadMatrices(b_fragment, b_tile + lane % 8 * 16 + lane / 8 % 2 * 8);
  }
  float sums[4] = {1, 1, 1, 1};
  cuda::Mma<Half>(sums, a_fragment, b_fragment[0], b_fragment[1]);
  for (int i = 0; i < 4; ++i) {
    Store(d + (lane / 4 + i / 2 * 8) * 8 + lane % 4 * 2 + i % 2, sums[i]);
  }
}

TEST_F(SimtTest, LdmatrixAndMmaGiveThePlainProduct) {
  Random random(1);
  std::vector<float> values(256 + 128);  // a, then b.
  for (float& value : values) value = random.Between(-20, 20);
  for (const bool bf16 : {true, false}) {
    std::vector<uint16_t> bits(values.size());
    std::ranges::transform(values, bits.begin(),
                           bf16 ? FloatToBf16 : FloatToF16);
    const uint16_t* a = Upload(bits, stream_);
    float* d = NewOnDevice<float>(128);
    for (const bool k_by_n : {true, false}) {
      std::vector<float> want(128, 1);
      for (int i = 0; i < 128; ++i) {
        for (int k = 0; k < 16; ++k) {
          want[i] += values[i / 8 * 16 + k] *
                     values[256 + (k_by_n ? k * 8 + i % 8 : i % 8 * 16 + k)];
        }
      }
      ASSERT_CUDA(
          Run({1, 32, 768},
              bf16 ? MultiplyTiles<__nv_bfloat16> : MultiplyTiles<__half>, a,
              a + 256, d, k_by_n));
      EXPECT_EQ(Download(d, 128, stream_), want);
    }
  }
}

// Element (row, column) of matrix i is 64i + 8 * row + column.
__global__ void ShowFragments(uint32_t* out) {
  for (int i = threadIdx.x; i < 256; i += 32) SharedAs<uint16_t>()[i] = i;
  __syncwarp();
  uint32_t plain[4];
  uint32_t transposed[4];
  cuda::LoadMatrices(plain, SharedAs<uint16_t>() + 8 * threadIdx.x);
  cuda::LoadMatricesTransposed(transposed,
                               SharedAs<uint16_t>() + 8 * threadIdx.x);
  Store(out + 2 * threadIdx.x, plain[2]);
  Store(out + 2 * threadIdx.x + 1, transposed[2]);
}

// A matmul cannot tell if both operands permute k in the same way.
TEST_F(SimtTest, LdmatrixGivesEachLaneItsDocumentedElements) {
  uint32_t* out = NewOnDevice<uint32_t>(64);
  ASSERT_CUDA(Run({1, 32, 512}, ShowFragments, out));
  // Lane 13 gets (3, 2) and (3, 3), or transposed (2, 3) and (3, 3).
  EXPECT_EQ(Download(out + 2 * 13, 2, stream_),
            (std::vector<uint32_t>{154 | 155 << 16, 147 | 155 << 16}));
}

TEST_F(SimtTest, CountsSectorsOfCoalescedStridedAndBroadcastAccesses) {
  float* memory = NewOnDevice<float>(1024);
  const auto traffic = [&](auto kernel, auto* in, int stride) {
    StartCountingTraffic();
    EXPECT_CUDA(Run({1, 64}, kernel, in, in, stride));
    return StopCountingTraffic();
  };
  using testing::FieldsAre;  // requests, bytes, distinct, sectors, vector
  const Traffic coalesced = traffic(CopyStrided<float>, memory, 1);
  EXPECT_EQ(coalesced.launches, 1);
  EXPECT_THAT(coalesced.loads, FieldsAre(2, 256, 256, 8, 0));
  const Traffic strided = traffic(CopyStrided<float>, memory, 8);
  EXPECT_THAT(strided.loads, FieldsAre(2, 256, 256, 64, 0));
  EXPECT_THAT(strided.stores, FieldsAre(2, 256, 256, 8, 0));
  EXPECT_EQ(traffic(CopyStrided<float>, memory + 1, 1).loads.sectors, 10);
  EXPECT_THAT(traffic(CopyStrided<float>, memory, 0).loads,
              FieldsAre(2, 256, 8, 2, 0));
  EXPECT_THAT(
      traffic(CopyStrided<float4>, reinterpret_cast<float4*>(memory), 1).loads,
      FieldsAre(2, 1024, 1024, 32, 1024));
}

__global__ void SumOwnRun(const float* in, float* out, int count) {
  float sum = 0;
  for (int i = 0; i < count; ++i) sum += Load(in + threadIdx.x * count + i);
  if (threadIdx.x == 0) Store(out, sum);
}

TEST_F(SimtTest, EachPassOfALoopIsItsOwnRequest) {
  float* memory = NewOnDevice<float>(256);
  StartCountingTraffic();
  ASSERT_CUDA(Run({}, SumOwnRun, memory, memory, 8));
  const Traffic traffic = StopCountingTraffic();
  EXPECT_EQ(traffic.loads.requests, 8);
  EXPECT_EQ(traffic.loads.sectors, 256);
  EXPECT_EQ(traffic.stores.sectors, 1);
}

__global__ void LoadRows(int pitch) {
  uint32_t registers[4];
  cuda::LoadMatrices(registers, cuda::SharedMemory() + threadIdx.x * pitch);
}

TEST_F(SimtTest, CountsLdmatrixBankConflicts) {
  for (const auto& [pitch, conflicts] :
       {std::pair(144, 0), {128, 28}, {32, 4}, {0, 0}}) {
    StartCountingTraffic();
    ASSERT_CUDA(Run({1, 32, 32 * 144}, LoadRows, pitch));
    const Traffic traffic = StopCountingTraffic();
    EXPECT_EQ(traffic.matrix_loads, 1);
    EXPECT_EQ(traffic.bank_conflicts, conflicts) << pitch;
  }
}

template <typename Index>
__global__ void MarkRows(uint8_t* out) {
  const auto index = static_cast<Index>(uint64_t{blockIdx.x} * 4096);
  Store<uint8_t>(out + index, 1);
}

TEST_F(SimtTest, EdgeBlocksReachIndexesPastTwoToThe31) {
  constexpr int64_t kRows = (1 << 19) + 8;
  RunOnlyEdgeBlocks(2);
  uint8_t* out = NewOnDevice<uint8_t>(kRows * 4096);
  ASSERT_CUDA(Run({kRows, 1}, MarkRows<int64_t>, out));
  for (const int64_t row : {int64_t{1}, int64_t{2}, kRows - 3, kRows - 2}) {
    EXPECT_EQ(Download(out + row * 4096, 1, stream_)[0],
              row == 1 || row == kRows - 2);
  }
  EXPECT_REFUSED(Run({kRows, 1}, MarkRows<int32_t>, out),
                 cudaErrorIllegalAddress, "bad store");
}

TEST_F(SimtTest, ArgumentsAreFrozenAtTheLaunch) {
  int* out = NewOnDevice<int>(1);
  int value = 1;
  const cudaLaunchConfig_t config{1, 1, 0, stream_};
  ASSERT_CUDA(cudaLaunchKernelEx(
      &config, +[](int* to, int what) { Store(to, what); }, out, value));
  value = 2;
  EXPECT_EQ(Download(out, 1, stream_)[0], 1);
}

TEST(SimtIntrinsicsTest, MatchTheDeviceAtTheirEdges) {
  EXPECT_EQ(cuda::Exp2(-126), 0x1p-126F);
  EXPECT_EQ(cuda::Exp2(-127), 0);
  EXPECT_EQ(cuda::Exp2(-INFINITY), 0);
  EXPECT_EQ(__fdividef(0x1p127F, 0x1p127F), 0);
  EXPECT_EQ(__clz(0), 32);
  EXPECT_EQ(__ffs(8), 4);
  EXPECT_EQ(max(NAN, 1.0F), 1);
  EXPECT_EQ(min(-1, 1U), 1);
}

}  // namespace
}  // namespace lockstep::harness
