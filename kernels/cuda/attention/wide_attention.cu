// Attention for heads of up to 512, on mma.sync. One warp's registers cannot
// hold the sums of such a head, nor shared memory a resident tile of it. So
// four warps share some resident tokens, and each keeps a quarter of the
// columns of their operands and sums in registers. They add their quarters of
// each score through shared memory, so nothing is multiplied twice. A block is
// two such groups, and one stage of 16 tokens is filled while the other is
// used.
#include "kernels/cuda/attention/flash_gradients.h"

namespace lockstep::cuda {
namespace {

constexpr int kWideHead = kMaxHeadSize;
constexpr int kQuarters = 4;
constexpr int kQuarterCols = kWideHead / kQuarters;
constexpr int kWideGroups = 2;
constexpr int kWideThreads = kWideGroups * kQuarters * kWarpSize;
constexpr int kWideStep = kWideForwardTiling.step;
static_assert(kWideQueryGradientTiling.step == kWideStep &&
              kWideKeyGradientTiling.step == kWideStep);
static_assert(kWideQueryGradientTiling.rows == kWideGroups * 16 &&
              kWideKeyGradientTiling.rows == kWideGroups * 16);

__device__ __forceinline__ int GroupOfWarp() { return Warp() / kQuarters; }
__device__ __forceinline__ int LeftOfWarp() {
  return Warp() % kQuarters * kQuarterCols;
}

template <typename T>
using WideTile = Tile<T, kWideStep, kWideHead>;

// The shared memory that is left over, where each thread of a kernel that is
// short of registers keeps 16 words of an operand. It comes first.
struct ParkedOperands {
  static constexpr int kEach = 4;
  using Words = Stored<uint32_t, 4>;

  static __device__ Words& Own(int index) {
    return reinterpret_cast<ParkedOperands*>(SharedMemory())
        ->words[index][threadIdx.x];
  }

  Words words[kEach][kWideThreads];
};

// A warp's quarter of kRows tokens, as the left operand of its matmuls.
template <typename T, int kRows, bool kParks = false>
struct Quarter {
  static constexpr int kSteps = kQuarterCols / 16;
  static constexpr int kTiles = kRows / 16;
  static constexpr int kParked = kParks ? ParkedOperands::kEach : 0;

  __device__ __forceinline__ Quarter(const Head<T>& head, int first) {
#pragma unroll
    for (int r = 0; r < kRows / 8; ++r) {
      const int token = first + 8 * r + Lane() / kQuad;
      const auto* row = reinterpret_cast<const uint32_t*>(
                            head.matrix.At(token, LeftOfWarp())) +
                        Lane() % kQuad;
#pragma unroll
      for (int chunk = 0; chunk < 2 * kSteps; ++chunk) {
        blocks[chunk / 2 * kTiles + r / 2].words[chunk % 2 * 2 + r % 2] =
            head.Has(token, LeftOfWarp() / kChunk + chunk)
                ? Load(row + chunk * kQuad)
                : 0;
      }
    }
#pragma unroll
    for (int i = 0; i < ParkedOperands::kEach; ++i) {
      if constexpr (kParks) ParkedOperands::Own(i) = blocks[i];
    }
  }

  // this · (the same columns of `b`)ᵀ
  __device__ __forceinline__ Fragment<kRows, kWideStep> TimesTransposed(
      WideTile<T>& b) const {
    Fragment<kRows, kWideStep> out;
#pragma unroll
    for (int k = 0; k < kSteps; ++k) {
      uint32_t right[4];
      LoadMatrices(right,
                   &b.At(Lane() / 16 * 8 + Lane() % 8, 2 * k + Lane() / 8 % 2) +
                       LeftOfWarp() / kChunk);
#pragma unroll
      for (int m = 0; m < kTiles; ++m) {
        const int i = k * kTiles + m;
        const auto left = i < kParked ? ParkedOperands::Own(i) : blocks[i];
        Mma<T>(out.tiles[m][0], left.words, right[0], right[1]);
        Mma<T>(out.tiles[m][1], left.words, right[2], right[3]);
      }
    }
    return out;
  }

  ParkedOperands::Words blocks[kSteps * kTiles];  // Of 16 x 16.
};

// Where a group's warps add up their fragments.
struct QuarterSums {
  // Each warp gets the same bits. The whole block calls it, with a barrier
  // between two calls.
  template <typename... Fragments>
  __device__ __forceinline__ void AddUp(Fragments&... fragments) {
    int next = 0;
    (ForVectors(fragments,
                [&](float(&own)[4]) {
                  vectors[Warp()][next++][Lane()] = Narrow<float>(
                      Floats<4>{{own[0], own[1], own[2], own[3]}});
                }),
     ...);
    __syncthreads();
    next = 0;
    (ForVectors(fragments, [&](float(&own)[4]) { Total(next++, own); }), ...);
  }

  template <int kRows, typename Function>
  static __device__ __forceinline__ void ForVectors(
      Fragment<kRows, kWideStep>& fragment, Function function) {
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) function(fragment.tiles[i / 2][i % 2]);
  }

  __device__ __forceinline__ void Total(int index, float (&out)[4]) const {
    const int first = GroupOfWarp() * kQuarters;
    Floats<4> sum = Widen(vectors[first][index][Lane()]);
#pragma unroll
    for (int i = 1; i < kQuarters; ++i)
      sum = sum + Widen(vectors[first + i][index][Lane()]);
#pragma unroll
    for (int i = 0; i < 4; ++i) out[i] = sum[i];
  }

  Stored<float, 4> vectors[kWideGroups * kQuarters][4][kWarpSize];
};

template <typename T>
struct WideKeyStage {
  __device__ __forceinline__ void Fetch(const AttentionArgs<T>& a, int key_head,
                                        int first) {
    k.template Fetch<kWideThreads>(Head<T>(a, a.k, key_head), first);
    v.template Fetch<kWideThreads>(Head<T>(a, a.v, key_head), first);
  }

  WideTile<T> k, v;
};

template <typename Stage>
struct WideShared {
  static __device__ WideShared& Get() {
    return *reinterpret_cast<WideShared*>(SharedMemory());
  }

  ParkedOperands parked;
  QuarterSums sums;
  Stage stages[2];
};

// Calls function(key, stage) for the keys that stream past a piece of queries.
template <typename T, typename Function>
__device__ __forceinline__ void ForKeyStages(const AttentionArgs<T>& a,
                                             const Piece& piece,
                                             Function function) {
  auto& stages = WideShared<WideKeyStage<T>>::Get().stages;
  const int key_head = piece.head / a.group;
  stages[0].Fetch(a, key_head, piece.begin);
#pragma unroll 1
  for (int key = piece.begin, turn = 0; key < piece.end;
       key += kWideStep, turn ^= 1) {
    AwaitTiles();
    if (key + kWideStep < piece.end)
      stages[turn ^ 1].Fetch(a, key_head, key + kWideStep);
    function(key, stages[turn]);
  }
}

template <typename T>
struct WideForwardArgs : AttentionArgs<T> {
  Schedule schedule;
};

template <typename T>
__global__ void __launch_bounds__(kWideThreads, 1)
    WideForwardKernel(const WideForwardArgs<T> a) {
  constexpr int kRows = kWideForwardTiling.rows / kWideGroups;
  QuarterSums& sums = WideShared<WideKeyStage<T>>::Get().sums;
  const Piece piece = LoadPiece(a.schedule, blockIdx.x);
  const int first = piece.first + GroupOfWarp() * kRows;
  const Visibility<kRows> visibility(a, first);
  const Quarter<T, kRows, /*kParks=*/true> q(Head<T>(a, a.q, piece.head),
                                             first);
  Fragment<kRows, kQuarterCols> out;
  RunningSoftmax<kRows> softmax;
  ForKeyStages(a, piece, [&](int key, WideKeyStage<T>& stage) {
    Fragment<kRows, kWideStep> scores = q.TimesTransposed(stage.k);
    sums.AddUp(scores);
    visibility.Mask(a, key, scores);
    softmax.Absorb(scores, a.scale * kLog2E);
    softmax.Rescale(out);
    AddProduct(out, scores, stage.v, LeftOfWarp());
  });
  // A group's warps all store the same log-sum-exp.
  softmax.Finish(a, piece.head, first, out);
  StoreSums(out, 1, Head<T>(a, a.out, piece.head), first, LeftOfWarp());
}

// Works out the stats of a lane's two queries, and stores them for the keys'
// kernel. The whole block calls it.
template <typename T>
__device__ __forceinline__ void WriteWideStats(
    const AttentionGradientArgs<T>& a, const Quarter<T, 16>& d_out, int head,
    int first, SoftmaxStats (&stats)[2]) {
  const Quarter<T, 16> out(Head<T>(a, a.out, head), first);
  Fragment<16, kWideStep> dots;  // A row's is in its first element.
#pragma unroll
  for (int i = 0; i < 4 * out.kSteps; ++i) {
    const Floats<2> values =
        Widen(Stored<T, 2>{{out.blocks[i / 4].words[i % 4]}});
    const Floats<2> gradients =
        Widen(Stored<T, 2>{{d_out.blocks[i / 4].words[i % 4]}});
    dots(i % 2, 0) += values[0] * gradients[0] + values[1] * gradients[1];
  }
  WideShared<WideKeyStage<T>>::Get().sums.AddUp(dots);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int query = first + dots.Row(r);
    stats[r] = {.delta = ReduceLanes(dots(r, 0), kQuad, Plus())};
    if (query >= a.tokens) continue;
    stats[r].log2_sum_exp = Load(a.log_sum_exp.At(query, head)) * kLog2E;
    stats[r].first_key = a.FirstKey(query);
    if (LeftOfWarp() == 0 && Lane() % kQuad == 0)
      Store(StatsOf(a, head, query), stats[r]);
  }
}

template <typename T>
__global__ void __launch_bounds__(kWideThreads, 1)
    WideQueryGradientKernel(const FlashGradientArgs<T> a) {
  QuarterSums& sums = WideShared<WideKeyStage<T>>::Get().sums;
  const Piece piece = LoadPiece(a.query_schedule, blockIdx.x);
  const int first = piece.first + GroupOfWarp() * 16;
  const Visibility<16> visibility(a, first);
  const Quarter<T, 16> q(Head<T>(a, a.q, piece.head), first);
  const Quarter<T, 16> d_out(Head<T>(a, a.d_out, piece.head), first);
  SoftmaxStats stats[2];
  WriteWideStats(a, d_out, piece.head, first, stats);
  const float log2_scale = a.scale * kLog2E;
  Fragment<16, kQuarterCols> d_q;
  ForKeyStages(a, piece, [&](int key, WideKeyStage<T>& stage) {
    Fragment<16, kWideStep> scores = q.TimesTransposed(stage.k);
    Fragment<16, kWideStep> d_weights = d_out.TimesTransposed(stage.v);
    sums.AddUp(scores, d_weights);
    visibility.Mask(a, key, scores);
    scores.ForEach([&](int r, int c, float& score) {
      score = Exp2(score * log2_scale - stats[r].log2_sum_exp) *
              (d_weights(r, c) - stats[r].delta);
    });
    AddProduct(d_q, scores, stage.k, LeftOfWarp());
  });
  StoreSums(d_q, a.scale, Head<T>(a, a.d_q, piece.head), first, LeftOfWarp());
}

template <typename T>
using WideQueryStage = FlashQueryStage<T, kWideStep, kWideHead>;

template <typename T>
__global__ void __launch_bounds__(kWideThreads, 1)
    WideKeyGradientKernel(const FlashGradientArgs<T> a) {
  auto& [parked, sums, stages] = WideShared<WideQueryStage<T>>::Get();
  const Piece piece = LoadPiece(a.key_schedule, blockIdx.x);
  if (!piece.exists()) return;
  const int first = piece.first + GroupOfWarp() * 16;
  const int left = LeftOfWarp();
  int head = piece.first_query_head;
  stages[0].template Fetch<kWideThreads>(a, head, piece.first);
  const Quarter<T, 16> k(Head<T>(a, a.k, piece.head), first);
  const Quarter<T, 16, /*kParks=*/true> v(Head<T>(a, a.v, piece.head), first);
  Fragment<16, kQuarterCols> d_k;
  Fragment<16, kQuarterCols> d_v;
  const int end_head = head + piece.query_heads;
#pragma unroll 1
  for (int next = piece.first, turn = 0; head < end_head; turn ^= 1) {
    const int query = next;
    next += kWideStep;
    if (next == piece.end) {
      next = piece.first;
      ++head;
    }
    AwaitTiles();
    if (head < end_head)
      stages[turn ^ 1].template Fetch<kWideThreads>(a, head, next);
    WideQueryStage<T>& stage = stages[turn];
    Fragment<16, kWideStep> weights = k.TimesTransposed(stage.q);
    Fragment<16, kWideStep> d_scores = v.TimesTransposed(stage.d_out);
    sums.AddUp(weights, d_scores);
    stage.Weigh(weights, first, query, a.scale * kLog2E);
    stage.Differentiate(d_scores, weights);
    AddProduct(d_v, weights, stage.d_out, left);
    AddProduct(d_k, d_scores, stage.q, left);
  }
  if (piece.parts > 1) return StoreKeyPart(a, piece, first, left, d_k, d_v);
  StoreSums(d_k, a.scale, Head<T>(a, a.d_k, piece.head), first, left);
  StoreSums(d_v, 1, Head<T>(a, a.d_v, piece.head), first, left);
}

}  // namespace

cudaError_t RunWide(const AttentionForward& op, const Queue& queue) {
  return WithHalfType(op, [&]<typename T>(Instance<T>) {
    const WideForwardArgs<T> args{AttentionArgs<T>::Of(op),
                                  {op, kWideForwardTiling, queue}};
    if (const cudaError_t error = PlanSchedules(op, queue, args.schedule))
      return error;
    return Launch(queue, WideForwardKernel<T>,
                  {.blocks = args.schedule.most_pieces(),
                   .threads = kWideThreads,
                   .shared_bytes = sizeof(WideShared<WideKeyStage<T>>)},
                  args);
  });
}

cudaError_t RunWide(const AttentionBackward& op, const Queue& queue) {
  return WithHalfType(op.forward, [&]<typename T>(Instance<T>) {
    return RunGradientKernels<T>(
        op, queue, kWideThreads,
        {WideQueryGradientKernel<T>, kWideQueryGradientTiling,
         sizeof(WideShared<WideKeyStage<T>>)},
        {WideKeyGradientKernel<T>, kWideKeyGradientTiling,
         sizeof(WideShared<WideQueryStage<T>>)});
  });
}

}  // namespace lockstep::cuda
