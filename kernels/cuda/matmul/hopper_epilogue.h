// What the Hopper matmul does with a tile's sums. A lane takes them a patch at
// a time: 8 adjacent columns of each of its 4 rows, so every access has 16
// bytes. The sums are rounded first, as they would be on their way to a
// separate pass.
#pragma once

#include "kernels/cuda/activation.h"
#include "kernels/cuda/fp8_patch.h"
#include "kernels/cuda/matmul/hopper_mainloop.h"

namespace lockstep::cuda {

inline constexpr int kPatchCols = kQuad * kChunk;  // Over a quad.
inline constexpr int kPatches = kMatMulTileSide / kPatchCols;

// Where a lane's columns of a patch start.
__device__ __forceinline__ int ColOf(const MatMulTile& tile, int patch) {
  return tile.col + patch * kPatchCols + Lane() % kQuad * kChunk;
}

template <typename T>
__device__ __forceinline__ Stored<T, kChunk> Rounded(TileSums& sums, int r,
                                                     int patch, float factor) {
  return CollectChunk<T>(sums.halves[r % 2], r / 2, patch * kQuad, factor);
}

// Adds the group's row of `bias`, which has `cols`. The right half of the sums
// lies `right_offset` columns after the left.
template <typename T>
__device__ __forceinline__ void AddBias(const Matrix<T>& bias, int cols,
                                        int right_offset,
                                        const MatMulTile& tile,
                                        TileSums& sums) {
  using Half = Fragment<16, kMatMulTileSide / 2>;
  if (!bias.present()) return;
#pragma unroll
  for (int c = 0; c < 2 * Half::kOwnCols; c += 2) {
    const int col = tile.col + c / Half::kOwnCols * right_offset +
                    Half::Col(c % Half::kOwnCols);
    // Past the edge any will do, and the loads need no branch.
    const Floats<2> pair =
        bias.template Read<2>(tile.group, min(col, cols - 2));
#pragma unroll
    for (int r = 0; r < TileSums::kOwnRows; ++r) {
      sums(r, c) += pair[0];
      sums(r, c + 1) += pair[1];
    }
  }
}

// Stores the sums, with their bias or their scale.
template <typename T>
class StoreEpilogue {
 public:
  struct Args {
    static Args Of(const MatMul& op, const Queue& /*queue*/) {
      return {static_cast<int>(op.out.cols), Matrix<T>::Of(op.out),
              Matrix<T>::Of(op.bias), op.scale};
    }

    int cols;
    Matrix<T> out;
    Matrix<T> bias;  // A row for each group; optional.
    float scale;
  };

  __device__ explicit StoreEpilogue(const Args& args) : a_(args) {}

  __device__ __forceinline__ void Forward(const MatMulTile& tile,
                                          TileSums& sums) {
    AddBias(a_.bias, a_.cols, kMatMulTileSide / 2, tile, sums);
#pragma unroll
    for (int i = 0; i < kPatches * TileSums::kOwnRows; ++i) {
      const int r = i / kPatches;
      const int row = tile.row + TileSums::Row(r);
      const int col = ColOf(tile, i % kPatches);
      const auto chunk = Rounded<T>(sums, r, i % kPatches, a_.scale);
      if (row < tile.end_row && col < a_.cols)
        Store(reinterpret_cast<Stored<T, kChunk>*>(a_.out.At(row, col)), chunk);
    }
  }

  __device__ __forceinline__ void Backward(const MatMulTile& tile,
                                           TileSums& sums) {
    Forward(tile, sums);
  }

  __device__ void Finish(int /*slot*/) {}

 private:
  const Args& a_;
};

// T is the compute type.
template <typename T>
struct GateArgs {
  static GateArgs Of(const MatMul& op, const Queue& queue) {
    const bool is_forward = op.epilogue == MatMul::Epilogue::kGated;
    const Tensor& hidden = is_forward ? op.out : op.aux;
    Tensor activated = is_forward ? op.aux : op.out;
    if (op.epilogue == MatMul::Epilogue::kGatedGradient) activated = {};
    return {static_cast<int>(hidden.cols / 2),
            Matrix<T>::Of(op.bias),
            Matrix<T>::Of(hidden),
            Matrix<T>::Of(activated),
            Fp8Destination::Of(op.fp8, queue),
            op.a_scaling,
            op.b_scaling};
  }

  int width;  // Of the activation.
  Matrix<T>
      bias;  // A row for each group. Optional, and only forward in 16 bits.
  // The gates, and then the values that they gate. Backward, without `fp8`,
  // they are replaced by their gradients.
  Matrix<T> hidden;
  Matrix<T> activated;  // Optional going backward.
  Fp8Destination fp8;
  const Fp8Scaling* a_scaling;
  const Fp8Scaling* b_scaling;
};

// Left is the type of `a`. If that is FP8, so is the result.
template <typename T, typename Left, Activation kKind>
class GateEpilogue {
 public:
  using Args = GateArgs<T>;

  __device__ explicit GateEpilogue(const Args& args) : a_(args) {}

  __device__ __forceinline__ void Forward(const MatMulTile& tile,
                                          TileSums& sums) {
    const Scales scales = ReadScales();
    if constexpr (!kFp8) AddBias(a_.bias, 2 * a_.width, a_.width, tile, sums);
#pragma unroll
    for (int patch = 0; patch < kPatches / 2; ++patch) {
      const int col = ColOf(tile, patch);
      [[maybe_unused]] Fp8Patch<DType::kE4M3> in_fp8;
#pragma unroll
      for (int r = 0; r < TileSums::kOwnRows; ++r) {
        const int row = tile.row + TileSums::Row(r);
        const Chunk gate = Rounded<T>(sums, r, patch, scales.of_sums);
        const Chunk up =
            Rounded<T>(sums, r, kPatches / 2 + patch, scales.of_sums);
        Floats<kChunk> values = Widen(gate);
#pragma unroll
        for (int i = 0; i < kChunk; ++i)
          values[i] = Activate<kKind>(values[i]).value *
                      UpFactor<kKind>(Widen(up)[i]).value;
        const bool inside = IsInside(tile, row, col);
        if constexpr (kFp8) SetRow(in_fp8, r, values, scales, inside);
        if (!inside) continue;
        Store(reinterpret_cast<Chunk*>(a_.hidden.At(row, col)), gate);
        Store(reinterpret_cast<Chunk*>(a_.hidden.At(row, a_.width + col)), up);
        if constexpr (!kFp8) a_.activated.Write(row, col, values);
      }
      if constexpr (kFp8) WriteFp8(in_fp8, tile, col, 0);
    }
  }

  __device__ __forceinline__ void Backward(const MatMulTile& tile,
                                           TileSums& sums) {
    const Scales scales = ReadScales();
    // Each patch's loads are in flight during the one before it.
    HiddenPatch hidden[2];
    ReadHidden(tile, 0, hidden[0]);
    Chunk d_outs[kPatches][TileSums::kOwnRows];
#pragma unroll
    for (int i = 0; i < kPatches * TileSums::kOwnRows; ++i) {
      Chunk& d_out = d_outs[i / TileSums::kOwnRows][i % TileSums::kOwnRows];
      d_out = Rounded<T>(sums, i % TileSums::kOwnRows, i / TileSums::kOwnRows,
                         scales.of_sums);
    }
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      if (patch + 1 < kPatches)
        ReadHidden(tile, patch + 1, hidden[(patch + 1) % 2]);
      BackwardPatch(tile, ColOf(tile, patch), hidden[patch % 2], d_outs[patch],
                    scales);
    }
  }

  // Each consumer warp calls it last.
  __device__ __forceinline__ void Finish(int slot) {
    if constexpr (kFp8) {
      const float largest = ReduceLanes(largest_, kWarpSize, Larger());
      if (Lane() == 0) Store(a_.fp8.largest + slot, largest);
    }
  }

 private:
  using Chunk = Stored<T, kChunk>;
  static constexpr bool kFp8 = sizeof(Left) == 1;

  struct HiddenPatch {
    Chunk gates[TileSums::kOwnRows];
    Chunk ups[TileSums::kOwnRows];
  };

  struct Scales {
    float of_sums = 1;
    float inverse_of_result = 1;
  };

  __device__ __forceinline__ Scales ReadScales() const {
    if constexpr (kFp8) {
      return {Load(&a_.a_scaling->scale) * Load(&a_.b_scaling->scale),
              __fdividef(1, Load(&a_.fp8.scaling->scale))};
    } else {
      return {};
    }
  }

  __device__ bool IsInside(const MatMulTile& tile, int row, int col) const {
    return row < tile.end_row && col < a_.width;
  }

  __device__ __forceinline__ void ReadHidden(const MatMulTile& tile, int patch,
                                             HiddenPatch& hidden) const {
    const int col = ColOf(tile, patch);
#pragma unroll
    for (int r = 0; r < TileSums::kOwnRows; ++r) {
      const int row = tile.row + TileSums::Row(r);
      hidden.gates[r] = hidden.ups[r] = {};
      if (!IsInside(tile, row, col)) continue;
      hidden.gates[r] = a_.hidden.template ReadStored<kChunk>(row, col);
      hidden.ups[r] =
          a_.hidden.template ReadStored<kChunk>(row, a_.width + col);
    }
  }

  __device__ __forceinline__ void BackwardPatch(
      const MatMulTile& tile, int col, const HiddenPatch& hidden,
      const Chunk (&d_outs)[TileSums::kOwnRows], const Scales& scales) {
    [[maybe_unused]] Fp8Patch<DType::kE5M2> gates_in_fp8;
    [[maybe_unused]] Fp8Patch<DType::kE5M2> ups_in_fp8;
#pragma unroll
    for (int r = 0; r < TileSums::kOwnRows; ++r) {
      const auto [d_gate, d_up, activated] = GradientsOf<kKind>(
          Widen(hidden.gates[r]), Widen(hidden.ups[r]), Widen(d_outs[r]));
      const int row = tile.row + TileSums::Row(r);
      const bool inside = IsInside(tile, row, col);
      if constexpr (kFp8) {
        SetRow(gates_in_fp8, r, d_gate, scales, inside);
        SetRow(ups_in_fp8, r, d_up, scales, inside);
      } else if (inside) {
        a_.hidden.Write(row, col, d_gate);
        a_.hidden.Write(row, a_.width + col, d_up);
        if (a_.activated.present()) a_.activated.Write(row, col, activated);
      }
    }
    if constexpr (kFp8) {
      WriteFp8(gates_in_fp8, tile, col, 0);
      WriteFp8(ups_in_fp8, tile, col, a_.width);
    }
  }

  template <DType kFormat>
  __device__ __forceinline__ void SetRow(Fp8Patch<kFormat>& patch, int r,
                                         const Floats<kChunk>& values,
                                         const Scales& scales, bool inside) {
    const float largest =
        patch.SetRow(r, InBf16(values), scales.inverse_of_result);
    if (inside) largest_ = fmaxf(largest_, largest);
  }

  // A lane's rows are 8 apart, and the transposed copy needs them adjacent. So
  // four neighbouring quads first trade them.
  template <DType kFormat>
  __device__ __forceinline__ void WriteFp8(Fp8Patch<kFormat>& patch,
                                           const MatMulTile& tile, int col,
                                           int col_offset) const {
    TradeRowsBetweenQuads(patch);
    const int quad = Lane() / kQuad;
    const int row = tile.row + Warp() % 4 * kWarpSize + quad % 4 * 8 +
                    quad / 4 * kOwnFp8Rows;
    if (IsInside(tile, row, col)) patch.Write(a_.fp8, row, col_offset + col);
  }

  const Args& a_;
  float largest_ = 0;  // Of what this lane has written in FP8.
};

}  // namespace lockstep::cuda
