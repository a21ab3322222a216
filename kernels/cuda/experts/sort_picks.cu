// A counting sort with no atomics. The picks are cut into runs, and a warp
// counts each run's by expert. A warp for each expert then sums its counts over
// the runs, and the first warps walk their runs again to hand out the rows.
#include "kernels/cuda/experts/load_counts.h"
#include "kernels/cuda/warps.h"

namespace lockstep::cuda {
namespace {

constexpr int64_t kLeastPicksInRun = 128;
constexpr int64_t kMostRuns = 2048;
static_assert(kMaxExperts * (kMostRuns + 1) * sizeof(int32_t) <= kScratchBytes);

struct SortArgs {
  static SortArgs Of(const Tensor& picks, int64_t experts, const Queue& queue) {
    const int64_t run_picks =
        RoundUp(std::max(kLeastPicksInRun, CeilDiv(picks.size(), kMostRuns)),
                kWarpSize);
    const int64_t runs = CeilDiv(picks.size(), run_picks);
    return {.picks = Matrix<int32_t>::Of(picks),
            .counts = {reinterpret_cast<int32_t*>(queue.scratch), runs + 1},
            .all_picks = picks.size(),
            .run_picks = run_picks,
            .runs = static_cast<int>(runs),
            .picks_each = static_cast<int>(picks.cols),
            .experts = static_cast<int>(experts)};
  }

  Grid GridOfRuns() const {
    return GridOfWarps(runs, experts * sizeof(int32_t));
  }

  Matrix<int32_t> picks;
  // [E, runs + 1]: an expert's picks in each run. Once summed, those before
  // each run, and last all of them.
  Matrix<int32_t> counts;
  int64_t all_picks;
  int64_t run_picks;
  int runs;
  int picks_each;
  int experts;
  // The sort's results.
  int32_t* ends = nullptr;
  Matrix<int32_t> rows = {};
  int32_t* tokens = nullptr;
  // For the loads instead, which leave out padding.
  TokenDocuments documents = {};
  double* loads = nullptr;
};

// The sum over this lane and those below it.
__device__ __forceinline__ int SumUpToLane(int value) {
#pragma unroll
  for (unsigned distance = 1; distance < kWarpSize; distance *= 2) {
    const int below = __shfl_up_sync(kWholeWarp, value, distance);
    if (threadIdx.x >= distance) value += below;
  }
  return value;
}

// Calls function(i, before, own) for each of `count` values, with the sum of
// those before it. Returns the sum of them all.
template <typename Read, typename Function>
__device__ __forceinline__ int ScanByWarp(int count, Read read,
                                          Function function) {
  int total = 0;
  for (int first = 0; first < count; first += kWarpSize) {
    const int i = first + static_cast<int>(threadIdx.x);
    const int own = i < count ? read(i) : 0;
    const int through = total + SumUpToLane(own);
    if (i < count) function(i, through - own, own);
    total = __shfl_sync(kWholeWarp, through, kWarpSize - 1);
  }
  return total;
}

// Each pick of the run, in order, takes the next number of its expert's counter
// and passes it to function(token, j, number).
template <typename Function>
__device__ __forceinline__ void NumberPicks(const SortArgs& a, int64_t run,
                                            int32_t* counters,
                                            Function function) {
  const int64_t end = min(a.all_picks, (run + 1) * a.run_picks);
  const unsigned lower_lanes = (1U << threadIdx.x) - 1;
  for (int64_t first = run * a.run_picks; first < end; first += kWarpSize) {
    const auto index = static_cast<uint32_t>(first + threadIdx.x);
    const auto token = static_cast<int32_t>(index / a.picks_each);
    const auto j = static_cast<int>(index % a.picks_each);
    const bool counts =
        index < end && (a.loads == nullptr || !a.documents.IsPadding(token));
    const int expert = counts ? Load(a.picks.At(token, j)) : 0;
    // The lanes that have the same expert.
    unsigned peers = __ballot_sync(kWholeWarp, counts);
    for (int bit = 1; bit < a.experts; bit *= 2) {
      const unsigned have_bit = __ballot_sync(kWholeWarp, expert & bit);
      peers &= (expert & bit) != 0 ? have_bit : ~have_bit;
    }
    __syncwarp();
    const int next = counters[expert];
    __syncwarp();
    if (!counts) continue;
    if ((peers & lower_lanes) == 0) counters[expert] = next + __popc(peers);
    function(token, j, next + __popc(peers & lower_lanes));
  }
  __syncwarp();
}

__global__ void __launch_bounds__(kBlockThreads)
    CountPicksKernel(const SortArgs a) {
  const int64_t run = ItemOfWarp();
  if (run >= a.runs) return;
  auto* counters = SharedOfWarp<int32_t>(a.experts);
  ForVectorsOfLane<1>(a.experts, [&](int expert) { counters[expert] = 0; });
  NumberPicks(a, run, counters, [](int32_t, int, int32_t) {});
  ForVectorsOfLane<1>(a.experts, [&](int expert) {
    Store(a.counts.At(expert, run), counters[expert]);
  });
}

__global__ void __launch_bounds__(kBlockThreads)
    ScanCountsKernel(const SortArgs a) {
  const int64_t expert = ItemOfWarp();
  if (expert >= a.experts) return;
  int32_t* counts = a.counts.At(expert, 0);
  const int total = ScanByWarp(
      a.runs, [&](int run) { return Load(counts + run); },
      [&](int run, int before, int /*own*/) { Store(counts + run, before); });
  if (threadIdx.x > 0) return;
  Store(counts + a.runs, total);
  if (a.loads != nullptr)
    Store(a.loads + expert, Load(a.loads + expert) + total);
}

__global__ void __launch_bounds__(kBlockThreads)
    PlacePicksKernel(const SortArgs a) {
  const int64_t run = ItemOfWarp();
  if (run >= a.runs) return;
  auto* next_rows = SharedOfWarp<int32_t>(a.experts);
  ScanByWarp(
      a.experts, [&](int expert) { return Load(a.counts.At(expert, a.runs)); },
      [&](int expert, int start, int size) {
        next_rows[expert] = start + Load(a.counts.At(expert, run));
        if (run == 0) Store(a.ends + expert, start + size);
      });
  NumberPicks(a, run, next_rows, [&](int32_t token, int j, int32_t row) {
    Store(a.rows.At(token, j), row);
    Store(a.tokens + row, token);
  });
}

cudaError_t CountPicks(const SortArgs& args, const Queue& queue) {
  const cudaError_t error =
      Launch(queue, CountPicksKernel, args.GridOfRuns(), args);
  if (error != cudaSuccess) return error;
  return Launch(queue, ScanCountsKernel, GridOfWarps(args.experts), args);
}

}  // namespace

cudaError_t Run(const SortPicks& op, const Queue& queue) {
  SortArgs args = SortArgs::Of(op.picks, op.ends.cols, queue);
  args.ends = op.ends.As<int32_t>();
  args.rows = Matrix<int32_t>::Of(op.rows);
  args.tokens = op.tokens.As<int32_t>();
  if (const cudaError_t error = CountPicks(args, queue)) return error;
  return Launch(queue, PlacePicksKernel, args.GridOfRuns(), args);
}

cudaError_t AddLoads(const TallyRouting& op, const Queue& queue) {
  SortArgs args = SortArgs::Of(op.picks, op.loads.cols, queue);
  args.documents = TokenDocuments::Of(op.positions, op.targets);
  args.loads = op.loads.As<double>();
  return CountPicks(args, queue);
}

}  // namespace lockstep::cuda
