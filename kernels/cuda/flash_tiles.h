// What flash attention is made of: tiles in shared memory, fragments in a
// warp's registers, and the two Tensor Core products between them.
#pragma once

#include <climits>

#include "kernels/cuda/attention_args.h"
#include "kernels/cuda/reduce.h"

namespace lockstep::cuda {

inline constexpr int kFlashWarps = 4;
inline constexpr int kFlashThreads = kFlashWarps * kWarpSize;
// The elements of one 16-byte access.
inline constexpr int kChunk = 8;
// The lanes that share a fragment's rows.
inline constexpr int kQuad = 4;

__device__ __forceinline__ int Lane() {
  return static_cast<int>(threadIdx.x % kWarpSize);
}
__device__ __forceinline__ int Warp() {
  return static_cast<int>(threadIdx.x / kWarpSize);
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

// A warp's FP32 matrix of kRows x kCols. A lane holds kRows / 8 rows, 8 apart,
// and of each two columns in every 8.
template <int kRows, int kCols>
struct Fragment {
  static constexpr int kOwnRows = kRows / 8;
  static constexpr int kOwnCols = kCols / kQuad;

  // Where a lane's r-th row and c-th column are in the matrix.
  static __device__ int Row(int r) { return 8 * r + Lane() / kQuad; }
  static __device__ int Col(int c) {
    return c / 2 * 8 + Lane() % kQuad * 2 + c % 2;
  }

  __device__ float& operator()(int r, int c) {
    return tiles[r / 2][c / 2][r % 2 * 2 + c % 2];
  }

  // Calls function(r, c, element).
  template <typename Function>
  __device__ __forceinline__ void ForEach(Function function) {
#pragma unroll
    for (int c = 0; c < kOwnCols; ++c) {
#pragma unroll
      for (int r = 0; r < kOwnRows; ++r) function(r, c, (*this)(r, c));
    }
  }

  float tiles[kRows / 16][kCols / 8][4] = {};
};

// kRows tokens of a head, padded with zeros to D columns. The chunks of each
// row are permuted so that any eight rows of a column lie in different banks.
template <typename T, int kRows, int D>
struct Tile {
  static constexpr int kChunks = D / kChunk;

  __device__ Stored<T, kChunk>& At(int row, int chunk) {
    return chunks[row][chunk ^ (row % 8)];
  }

  // The block starts to copy the tokens from `first` on.
  __device__ __forceinline__ void Fetch(const Head<T>& head, int first) {
    constexpr int kRowsAtOnce = kFlashThreads / kChunks;
    const auto chunk = static_cast<int>(threadIdx.x % kChunks);
    const auto top = static_cast<int>(threadIdx.x / kChunks);
    const T* from = head.matrix.At(first + top, chunk * kChunk);
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsAtOnce) {
      const bool valid = head.Has(first + top + row, chunk);
      CopyAsync(&At(top, chunk) + row * kChunks,
                valid ? from : head.matrix.data, valid);
      from += kRowsAtOnce * head.matrix.stride;
    }
  }

  // Stores a warp's result as the tokens from `first` + `top` on. It passes
  // through the warp's own rows of the tile, so that it leaves in whole chunks.
  template <int kWarpRows>
  __device__ __forceinline__ void Deliver(Fragment<kWarpRows, D>& result,
                                          int top, const Head<T>& head,
                                          int first) {
    __syncwarp();
    result.ForEach([&](int r, int c, float value) {
      if (c % 2 != 0) return;
      At(top + result.Row(r), c / 2).words[Lane() % kQuad] =
          PackPair<T>(value, result(r, c + 1));
    });
    __syncwarp();
    const int chunk = Lane() % kChunks;
#pragma unroll
    for (int i = 0; i < kWarpRows; i += kWarpSize / kChunks) {
      const int row = top + i + Lane() / kChunks;
      if (!head.Has(first + row, chunk)) continue;
      Store(reinterpret_cast<Stored<T, kChunk>*>(
                head.matrix.At(first + row, chunk * kChunk)),
            At(row, chunk));
    }
  }

  Stored<T, kChunk> chunks[kRows][kChunks];
};

// out += (the warp's rows of `a`, from `top`) · bᵀ
template <typename T, int kWarpRows, int kRowsA, int kRowsB, int D>
__device__ __forceinline__ void AddProductWithTranspose(
    Fragment<kWarpRows, kRowsB>& out, Tile<T, kRowsA, D>& a, int top,
    Tile<T, kRowsB, D>& b) {
  constexpr int kChunks = D / kChunk;
#pragma unroll
  for (int chunk = 0; chunk < kChunks; chunk += 2) {
    const auto* a_row = &a.At(top + Lane() % 16, chunk + Lane() / 16);
    const auto* b_row =
        &b.At(Lane() / 16 * 8 + Lane() % 8, chunk + Lane() / 8 % 2);
    uint32_t left[kWarpRows / 16][4];
#pragma unroll
    for (int m = 0; m < kWarpRows / 16; ++m)
      LoadMatrices(left[m], a_row + 16 * m * kChunks);
#pragma unroll
    for (int n = 0; n < kRowsB / 16; ++n) {
      uint32_t right[4];
      LoadMatrices(right, b_row + 16 * n * kChunks);
#pragma unroll
      for (int m = 0; m < kWarpRows / 16; ++m) {
        Mma<T>(out.tiles[m][2 * n], left[m], right[0], right[1]);
        Mma<T>(out.tiles[m][2 * n + 1], left[m], right[2], right[3]);
      }
    }
  }
}

// out += a · b, with `a` rounded to T. A result's fragment is laid out as a
// left operand's is, so `a` never leaves its registers.
template <typename T, int kWarpRows, int kRowsB, int D>
__device__ __forceinline__ void AddProduct(Fragment<kWarpRows, D>& out,
                                           Fragment<kWarpRows, kRowsB>& a,
                                           Tile<T, kRowsB, D>& b) {
  constexpr int kChunks = D / kChunk;
#pragma unroll
  for (int k = 0; k < kRowsB / 16; ++k) {
    uint32_t left[kWarpRows / 16][4];
#pragma unroll
    for (int m = 0; m < kWarpRows / 16; ++m) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int r = 2 * m + i % 2;
        const int c = 4 * k + i / 2 * 2;
        left[m][i] = PackPair<T>(a(r, c), a(r, c + 1));
      }
    }
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
      uint32_t right[4];
      LoadMatricesTransposed(
          right, &b.At(Lane() % 16, chunk + Lane() / 16) + 16 * k * kChunks);
#pragma unroll
      for (int m = 0; m < kWarpRows / 16; ++m) {
        Mma<T>(out.tiles[m][chunk], left[m], right[0], right[1]);
        Mma<T>(out.tiles[m][chunk + 1], left[m], right[2], right[3]);
      }
    }
  }
}

// Once it returns, every thread's copies have landed, and every warp has
// finished with whatever it read before the call.
__device__ __forceinline__ void AwaitTiles() {
  CommitCopies();
  WaitCopies<0>();
  __syncthreads();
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
      const int first_key = a.FirstKey(query);
#pragma unroll
      for (int c = 0; c < scores.kOwnCols; ++c) {
        const int own_key = key + scores.Col(c);
        if (own_key < first_key || own_key > query) scores(r, c) = -INFINITY;
      }
    }
  }

  int first;
  int earliest_key;
  int latest_first_key;
};

// Calls function(Instance<T, D>), with heads padded to D.
template <typename Function>
cudaError_t WithHeadSize(const AttentionForward& op, const Function& function) {
  if (op.q.dtype == DType::kBF16) {
    return op.head_size <= 64 ? function(Instance<__nv_bfloat16, 64>())
                              : function(Instance<__nv_bfloat16, 128>());
  }
  return op.head_size <= 64 ? function(Instance<__half, 64>())
                            : function(Instance<__half, 128>());
}

}  // namespace lockstep::cuda
