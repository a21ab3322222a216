// What the delta rule's Tensor Core kernels are made of: BF16 tiles in shared
// memory, and one mma.sync matmul that takes its operands either way round.
#pragma once

#include "kernels/cuda/linear_attention/rule_args.h"
#include "kernels/cuda/tensor_cores/fragment.h"

namespace lockstep::cuda::delta {

using Bf16 = __nv_bfloat16;
using Piece = Stored<Bf16, kChunk>;  // One 16-byte access.

inline constexpr int kTokens = kDeltaChunk;

// The part of a matrix that a tile holds. The rest of the tile is zeros.
struct Window {
  __device__ Window(const Matrix<Bf16>& whole, int64_t top, int64_t left,
                    int height, int width)
      : matrix{whole.At(top, left), whole.stride}, rows(height), cols(width) {}

  __device__ bool Has(int row, int col) const {
    return row < rows && col < cols;
  }
  __device__ Piece* At(int row, int col) const {
    return reinterpret_cast<Piece*>(matrix.At(row, col));
  }

  Matrix<Bf16> matrix;
  int rows;
  int cols;
};

// The padding puts any eight rows of a column in different banks.
template <int kRows, int kCols>
struct alignas(16) PaddedTile {
  // The block, of kThreads, starts to copy the window.
  template <int kThreads>
  __device__ __forceinline__ void Fetch(const Window& window) {
    constexpr int kAcross = kCols / kChunk;
    const auto col = static_cast<int>(threadIdx.x % kAcross * kChunk);
#pragma unroll
    for (int top = 0; top < kRows; top += kThreads / kAcross) {
      const int row = top + static_cast<int>(threadIdx.x / kAcross);
      if (kThreads / kAcross > kRows && row >= kRows) break;
      const bool valid = window.Has(row, col);
      CopyAsync(&at[row][col], window.At(valid ? row : 0, valid ? col : 0),
                valid);
    }
  }

  template <int V>
  __device__ Stored<Bf16, V>& Vector(int row, int col) {
    return *reinterpret_cast<Stored<Bf16, V>*>(&at[row][col]);
  }

  uint16_t at[kRows][kCols + kChunk];
};

using SquareTile = PaddedTile<kTokens, kTokens>;

// One value head's decays within a chunk. Rows past the sequence's end have no
// decay and a beta of 0.
struct alignas(16) Decays {
  // Γ[i][j]: from token j to token i.
  __device__ float Between(int i, int j) const {
    return j <= i && j >= start[i] ? Exp2(log2_sum[i] - log2_sum[j]) : 0;
  }

  __device__ __forceinline__ void Fetch(const Decays* global) {
    if (threadIdx.x >= sizeof(Decays) / sizeof(Piece)) return;
    CopyAsync(reinterpret_cast<Piece*>(this) + threadIdx.x,
              reinterpret_cast<const Piece*>(global) + threadIdx.x, true);
  }

  float log2_sum[kTokens];  // Since `start`, or since before the chunk.
  float a[kTokens];         // From before the chunk.
  float c[kTokens];         // To its last token.
  float beta[kTokens];
  int start[kTokens];  // Of the token's document; negative if in another chunk.
};
static_assert(sizeof(Decays) + 2 * sizeof(Bf16) * kTokens * kTokens ==
              kDeltaChunkFloats * sizeof(float));

// The scratch matrices hold one chunk of one value head after another.
struct ChunkArgs : DeltaRuleArgs<Bf16> {
  using DeltaRuleArgs::DeltaRuleArgs;

  Decays* decays = nullptr;
  Matrix<Bf16> inverses = {};  // Tᵀ
  Matrix<Bf16> scores = {};    // P
  // Only for gradients.
  Matrix<Bf16> states = {};     // Sᵀ
  Matrix<Bf16> d_states = {};   // dS'ᵀ
  Matrix<Bf16> updates = {};    // N
  Matrix<Bf16> d_updates = {};  // Z
};

// Where one chunk of one value head is. Values start at column `left`.
struct ChunkPlace {
  __device__ ChunkPlace(const ChunkArgs& args, int sequence, int chunk,
                        int value_head)
      : a(args),
        head(value_head),
        first(sequence * a.length + chunk * kTokens),
        rows(min(kTokens, a.length - chunk * kTokens)),
        number(a.ChunkNumber(sequence, chunk, head)) {}

  __device__ Window Keys(const Matrix<Bf16>& m) const {
    return {m, first, head / a.group * a.key_size, rows, a.key_size};
  }
  __device__ Window Values(const Matrix<Bf16>& m, int left) const {
    return {m, first, head * a.value_size + left, rows, a.value_size - left};
  }
  __device__ Window Square(const Matrix<Bf16>& m) const {
    return {m, number * kTokens, 0, kTokens, kTokens};
  }
  __device__ Window Updates(const Matrix<Bf16>& m, int left) const {
    return {m, number * kTokens, left, rows, a.value_size - left};
  }
  __device__ Window State(const Matrix<Bf16>& m, int left) const {
    return {m, number * a.value_size + left, 0, a.value_size - left,
            a.key_size};
  }

  const ChunkArgs& a;
  int head;
  int first;
  int rows;
  int64_t number;
};

// Operands of AddMatMul. A left one is 16 rows from `top`, and gives the words
// of its k-th 16 columns. A right one starts at column `left`, and gives those
// of its block (k, n).
template <typename Tile>
__device__ __forceinline__ auto Left(Tile& tile, int top) {
  return [&tile, top](int k, uint32_t(&words)[4]) {
    LoadMatrices(words, &tile.at[top + Lane() % 16][16 * k + Lane() / 16 * 8]);
  };
}
template <typename Tile>
__device__ __forceinline__ auto LeftTransposed(Tile& tile, int top) {
  return [&tile, top](int k, uint32_t(&words)[4]) {
    LoadMatricesTransposed(words,
                           &tile.at[16 * k + Lane() / 16 * 8 + Lane() % 8]
                                   [top + Lane() / 8 % 2 * 8]);
  };
}
template <int kCols>
__device__ __forceinline__ auto Rounded(Fragment<16, kCols>& sums) {
  return [&sums](int k, uint32_t(&words)[4]) {
    sums.template PackOperand<Bf16>(0, k, words);
  };
}
template <typename Tile>
__device__ __forceinline__ auto Right(Tile& tile, int left = 0) {
  return [&tile, left](int k, int n, uint32_t(&words)[4]) {
    LoadMatricesTransposed(
        words, &tile.at[16 * k + Lane() % 16][left + 16 * n + Lane() / 16 * 8]);
  };
}
template <typename Tile>
__device__ __forceinline__ auto RightTransposed(Tile& tile, int left = 0) {
  return [&tile, left](int k, int n, uint32_t(&words)[4]) {
    LoadMatrices(words, &tile.at[left + 16 * n + Lane() / 16 * 8 + Lane() % 8]
                                [16 * k + Lane() / 8 % 2 * 8]);
  };
}

// Which of the right operand's blocks are not zero.
enum class Filled : uint8_t { kAll, kUpper, kLower };

// A warp's out += left · right.
template <int kDepth, Filled kFilled = Filled::kAll, int kCols, typename A,
          typename B>
__device__ __forceinline__ void AddMatMul(Fragment<16, kCols>& out, A left,
                                          B right) {
#pragma unroll
  for (int k = 0; k < kDepth / 16; ++k) {
    uint32_t a[4];
    left(k, a);
#pragma unroll
    for (int n = 0; n < kCols / 16; ++n) {
      if (kFilled == Filled::kUpper ? k > n
                                    : kFilled == Filled::kLower && k < n)
        continue;
      uint32_t b[4];
      right(k, n, b);
      Mma<Bf16>(out.tiles[0][2 * n], a, b[0], b[1]);
      Mma<Bf16>(out.tiles[0][2 * n + 1], a, b[2], b[3]);
    }
  }
}

// Stores a warp's sums as the window's rows from `top`.
template <int kCols>
__device__ __forceinline__ void StoreRows(Fragment<16, kCols>& sums,
                                          const Window& window, int top) {
#pragma unroll
  for (int i = 0; i < 2 * kCols / (kQuad * kChunk); ++i) {
    const Piece piece = CollectChunk<Bf16>(sums, i % 2, i / 2 * kQuad, 1);
    const int row = top + sums.Row(i % 2);
    const int col = (i / 2 * kQuad + Lane() % kQuad) * kChunk;
    if (window.Has(row, col)) Store(window.At(row, col), piece);
  }
}

// Once it returns, every thread's copies have landed, but for the newest
// kPending groups, and every warp has finished with what it read before.
template <int kPending = 0>
__device__ __forceinline__ void AwaitCopies() {
  CommitCopies();
  WaitCopies<kPending>();
  __syncthreads();
}

}  // namespace lockstep::cuda::delta
