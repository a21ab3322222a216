#include "kernels/cpu/pack.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/pack.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

namespace {

// Eight lanes cover a row of A's panels with least waste, and divide B's.
using PanelTag = hn::CappedTag<float, 8>;
constexpr int64_t kPanelLanes = hn::MaxLanes(PanelTag());

// Calls `function` with the source's type and the kind of cell as constants.
template <typename Function>
HWY_INLINE void WithConstants(DType dtype, int values_per_cell,
                              const Function& function) {
  using std::integral_constant;
  const std::true_type pairs;
  const std::false_type singles;
  if (dtype == DType::kBF16) {
    const integral_constant<DType, DType::kBF16> bf16;
    values_per_cell == 2 ? function(bf16, pairs) : function(bf16, singles);
  } else if (dtype == DType::kF32) {
    const integral_constant<DType, DType::kF32> f32;
    values_per_cell == 2 ? function(f32, pairs) : function(f32, singles);
  } else {
    function(integral_constant<DType, DType::kF16>(), singles);
  }
}

// Asks for a row that is about to be packed. Rows lie far apart, and each is
// too short for the hardware to learn the pattern.
HWY_INLINE void PrefetchRow(const Tensor& source, int64_t row) {
  if (row >= source.rows) return;
  const std::byte* first = source.At(row);
  for (int64_t at = 0; at < source.cols * SizeOf(source.dtype); at += 64) {
    __builtin_prefetch(first + at);
  }
}

template <DType kSource, bool kPairs>
HWY_INLINE void PackOneRow(const std::byte* row, int64_t values, Cell* cells) {
  constexpr DType kPacked = kPairs ? DType::kBF16 : DType::kF32;
  const Row from(Tensor::Dense(const_cast<std::byte*>(row), kSource, 1, values),
                 0);
  auto* to = reinterpret_cast<std::byte*>(cells);
  // The last vector is stored whole, which also zeroes an odd value's partner.
  ForEachVector(values, [&](Lanes at) SIMD_LAMBDA {
    if (kPairs && kSource == DType::kBF16 && at.count == kLanes) {
      std::memcpy(to + at.first * 2, row + at.first * 2, kLanes * 2);
    } else {
      StoreWhole(from.Load(at), to + at.first * SizeOf(kPacked), kPacked);
    }
  });
}

// The cells for `count` adjacent columns, from one row or a pair of rows.
template <DType kSource, bool kPairs>
HWY_INLINE auto LoadCells(const std::byte* row, const std::byte* partner,
                          int64_t col, int64_t count) {
  const PanelTag tag;
  const hn::RebindToUnsigned<PanelTag> words;
  const auto load = [&](const std::byte* from) SIMD_LAMBDA {
    if (from == nullptr || count <= 0) return hn::Zero(words);
    from += col * SizeOf(kSource);
    const auto values = count >= kPanelLanes
                            ? LoadWhole(tag, from, kSource)
                            : LoadPart(tag, from, kSource, count);
    if constexpr (kPairs && kSource != DType::kBF16) {
      return hn::And(RoundToBf16(tag, values), hn::Set(words, 0xFFFF0000));
    } else {
      return hn::BitCast(words, values);
    }
  };
  if constexpr (kPairs) {
    return hn::Or(hn::ShiftRight<16>(load(row)), load(partner));
  } else {
    return load(row);
  }
}

// out[k][0..4) = rows[0..4)[k], for k up to `depth` rounded up to 4.
HWY_INLINE void TransposeFourRows(const Cell* rows, int64_t depth, Cell* out,
                                  int64_t out_stride) {
  const hn::FixedTag<uint32_t, 4> cells;
  const hn::FixedTag<uint64_t, 2> halves;
  for (int64_t k = 0; k < depth; k += 4) {
    const auto load = [&](int64_t row) SIMD_LAMBDA {
      return hn::Load(cells, rows + row * kPackedRowStride + k);
    };
    const auto store = [&](int64_t first, auto rows01,
                           auto rows23) SIMD_LAMBDA {
      const auto low = hn::BitCast(halves, rows01);
      const auto high = hn::BitCast(halves, rows23);
      Cell* at = out + (k + first) * out_stride;
      hn::Store(hn::BitCast(cells, hn::InterleaveLower(halves, low, high)),
                cells, at);
      hn::Store(hn::BitCast(cells, hn::InterleaveUpper(halves, low, high)),
                cells, at + out_stride);
    };
    const auto r0 = load(0);
    const auto r1 = load(1);
    const auto r2 = load(2);
    const auto r3 = load(3);
    store(0, hn::InterleaveLower(cells, r0, r1),
          hn::InterleaveLower(cells, r2, r3));
    store(2, hn::InterleaveUpper(cells, r0, r1),
          hn::InterleaveUpper(cells, r2, r3));
  }
}

}  // namespace

void PackRowsForTarget(const Tensor& source, int values_per_cell, Cell* out) {
  WithConstants(source.dtype, values_per_cell,
                [&](auto dtype, auto pairs) SIMD_LAMBDA {
                  for (int64_t r = 0; r < source.rows; ++r) {
                    PrefetchRow(source, r + 4);
                    PackOneRow<dtype, pairs>(source.At(r), source.cols,
                                             out + r * kPackedRowStride);
                  }
                });
}

void PackColumnsForTarget(const Tensor& source, const Panels& panels) {
  const Tensor from = source;
  const Panels to = panels;
  WithConstants(
      from.dtype, to.values_per_cell, [&](auto dtype, auto pairs) SIMD_LAMBDA {
        for (int64_t r = 0; r < from.rows; r += to.values_per_cell) {
          PrefetchRow(from, r + 8);
          if (pairs) PrefetchRow(from, r + 9);
          const std::byte* row = from.At(r);
          const std::byte* partner =
              r + 1 < from.rows ? from.At(r + 1) : nullptr;
          Cell* cells = to.data + (pairs ? r / 2 : r) * to.width;
          for (int64_t first = 0; first < from.cols;
               first += to.width, cells += to.stride) {
            // Cells past a narrow panel's row land on the next, not yet
            // written.
            for (int64_t j = 0; j < to.width; j += kPanelLanes) {
              hn::StoreU(LoadCells<dtype, pairs>(row, partner, first + j,
                                                 from.cols - first - j),
                         hn::RebindToUnsigned<PanelTag>(), cells + j);
            }
          }
        }
      });
}

void PackTransposedForTarget(const Tensor& source, const Panels& panels) {
  const Panels to = panels;
  const int64_t depth = CeilDiv(source.cols, to.values_per_cell);
  alignas(64) Cell rows[4 * kPackedRowStride] = {};
  WithConstants(
      source.dtype, to.values_per_cell,
      [&](auto dtype, auto pairs) SIMD_LAMBDA {
        for (int64_t first = 0; first < source.rows; first += 4) {
          for (int64_t r = first; r < std::min(first + 4, source.rows); ++r) {
            PrefetchRow(source, r + 4);
            PackOneRow<dtype, pairs>(source.At(r), source.cols,
                                     rows + (r - first) * kPackedRowStride);
          }
          TransposeFourRows(
              rows, depth,
              to.data + first / to.width * to.stride + first % to.width,
              to.width);
        }
      });
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(PackRowsForTarget);
HWY_EXPORT(PackColumnsForTarget);
HWY_EXPORT(PackTransposedForTarget);

void PackRows(const Tensor& source, int values_per_cell, Cell* out) {
  HWY_DYNAMIC_DISPATCH(PackRowsForTarget)(source, values_per_cell, out);
}

void PackColumns(const Tensor& source, const Panels& panels) {
  HWY_DYNAMIC_DISPATCH(PackColumnsForTarget)(source, panels);
}

void PackTransposed(const Tensor& source, const Panels& panels) {
  HWY_DYNAMIC_DISPATCH(PackTransposedForTarget)(source, panels);
}

}  // namespace lockstep::cpu
#endif
