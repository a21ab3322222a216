// What the attention kernels on Tensor Cores share: the mask, the softmax and
// the stores, on matrices in a warp's registers.
#pragma once

#include <climits>

#include "kernels/cuda/attention/args.h"
#include "kernels/cuda/attention/schedule.h"
#include "kernels/cuda/tensor_cores/fragment.h"

namespace lockstep::cuda {

// Reads a piece from the list that PlanSchedules wrote.
__device__ __forceinline__ Piece LoadPiece(const Schedule& schedule,
                                           uint32_t number) {
  return schedule.PieceAt(
      number, [&](uint32_t entry) { return Load(schedule.list() + entry); });
}

// One head's columns of a matrix.
template <typename T>
struct Head {
  __device__ Head(const AttentionArgs<T>& a, const Matrix<T>& whole, int index)
      : matrix{whole.At(0, int64_t{index} * a.head_size), whole.stride},
        tokens(a.tokens),
        size(a.head_size) {}

  __device__ bool Has(int token, int chunk) const {
    return token < tokens && chunk * kChunk < size;
  }

  Matrix<T> matrix;
  int tokens;
  int size;
};

// Stores a warp's sums, times `factor`, as the tokens from `first` on and the
// columns from `left` on. Each lane first collects a whole chunk.
template <typename T, int kRows, int kCols>
__device__ __forceinline__ void StoreSums(Fragment<kRows, kCols>& sums,
                                          float factor, const Head<T>& head,
                                          int first, int left = 0) {
#pragma unroll
  for (int r = 0; r < sums.kOwnRows; ++r) {
    const int token = first + sums.Row(r);
#pragma unroll
    for (int chunks = 0; chunks < kCols / kChunk; chunks += kQuad) {
      const Stored<T, kChunk> stored = CollectChunk<T>(sums, r, chunks, factor);
      const int chunk = left / kChunk + chunks + Lane() % kQuad;
      if (head.Has(token, chunk))
        Store(reinterpret_cast<Stored<T, kChunk>*>(
                  head.matrix.At(token, chunk * kChunk)),
              stored);
    }
  }
}

// Which keys the queries of a warp see.
template <int kWarpRows>
struct Visibility {
  template <typename T>
  __device__ Visibility(const AttentionArgs<T>& a, int first_query)
      : first(first_query),
        earliest_key(first < a.tokens ? a.FirstKey(first) : INT_MAX),
        latest_first_key(a.FirstKey(first + kWarpRows - 1)) {}

  __device__ bool SeesAny(int key, int count) const {
    return key < first + kWarpRows && key + count > earliest_key;
  }

  // Most tiles are seen whole, so the rest may read the positions again.
  template <typename T, int kKeys>
  __device__ __forceinline__ void Mask(
      const AttentionArgs<T>& a, int key,
      Fragment<kWarpRows, kKeys>& scores) const {
    if (key + kKeys - 1 <= first && key >= latest_first_key) return;
#pragma unroll
    for (int r = 0; r < scores.kOwnRows; ++r) {
      const int query = first + scores.Row(r);
      // Counted from the lane's first key, its others are constants, and so
      // take no registers.
      const int earliest = a.FirstKey(query) - key - scores.Col(0);
      const int latest = query - key - scores.Col(0);
#pragma unroll
      for (int c = 0; c < scores.kOwnCols; ++c) {
        const int own = c / 2 * kChunk + c % 2;
        if (own < earliest || own > latest) scores(r, c) = -INFINITY;
      }
    }
  }

  int first;
  int earliest_key;
  int latest_first_key;
};

// The online softmax of a warp's queries, over one tile of keys after another.
template <int kWarpRows>
struct RunningSoftmax {
  static constexpr int kOwnRows = kWarpRows / 8;

  __device__ RunningSoftmax() {
    for (float& value : largest) value = -INFINITY;
  }

  // Turns scores into weights, relative to the largest score so far.
  template <int kKeys>
  __device__ __forceinline__ void Absorb(Fragment<kWarpRows, kKeys>& scores,
                                         float log2_scale) {
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      float raised = largest[r];
#pragma unroll
      for (int c = 0; c < scores.kOwnCols; ++c)
        raised = fmaxf(raised, scores(r, c));
      raised = ReduceLanes(raised, kQuad, Larger());
      // A query whose document starts in a later tile has seen nothing yet.
      const float base = raised == -INFINITY ? 0 : raised;
      shrink[r] = Exp2((largest[r] - base) * log2_scale);
      largest[r] = raised;
      sum[r] *= shrink[r];
#pragma unroll
      for (int c = 0; c < scores.kOwnCols; ++c) {
        scores(r, c) = Exp2(scores(r, c) * log2_scale - base * log2_scale);
        sum[r] += scores(r, c);
      }
    }
  }

  // Brings the earlier tiles' output to the scale of the last Absorb.
  template <int D>
  __device__ __forceinline__ void Rescale(Fragment<kWarpRows, D>& out) const {
    out.ForEach([&](int r, int /*c*/, float& value) { value *= shrink[r]; });
  }

  // Normalizes `out`, and stores the log-sum-exp of the queries from `first`.
  template <typename T, int D>
  __device__ __forceinline__ void Finish(const AttentionArgs<T>& a, int head,
                                         int first,
                                         Fragment<kWarpRows, D>& out) const {
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      const float total = ReduceLanes(sum[r], kQuad, Plus());
      const float share = __fdividef(1, total);
#pragma unroll
      for (int c = 0; c < out.kOwnCols; ++c) out(r, c) *= share;
      const int query = first + out.Row(r);
      if (Lane() % kQuad == 0 && query < a.tokens)
        Store(a.log_sum_exp.At(query, head),
              largest[r] * a.scale + logf(total));
    }
  }

  float largest[kOwnRows];
  float shrink[kOwnRows];
  float sum[kOwnRows] = {};  // Of this lane's columns only.
};

// Calls function(Instance<T>) with the op's 16-bit type.
template <typename Function>
cudaError_t WithHalfType(const AttentionForward& op,
                         const Function& with_type) {
  if (op.q.dtype == DType::kF16) return with_type(Instance<__half>());
  return with_type(Instance<__nv_bfloat16>());
}

// Calls function(Instance<T, D>), with heads padded to D.
template <typename Function>
cudaError_t WithHeadSize(const AttentionForward& op, const Function& function) {
  return WithHalfType(op, [&]<typename T>(Instance<T>) {
    const int padded = PaddedHeadSize(op.head_size);
    if (padded == 256) return function(Instance<T, 256>());
    if (padded == 128) return function(Instance<T, 128>());
    return function(Instance<T, 64>());
  });
}

}  // namespace lockstep::cuda
