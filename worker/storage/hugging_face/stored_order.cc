#include "worker/storage/hugging_face/stored_order.h"

#include <cstring>

namespace lockstep {
namespace {

// A constant size compiles to one move.
void CopyElement(const char* from, int64_t from_index, char* to,
                 int64_t to_index, int64_t element_bytes) {
  if (element_bytes == 2) {
    std::memcpy(to + 2 * to_index, from + 2 * from_index, 2);
  } else {
    std::memcpy(to + 4 * to_index, from + 4 * from_index, 4);
  }
}

}  // namespace

StoredOrder::StoredOrder(const HfTensor& tensor)
    : cols_(tensor.parameter->is_vector() ? 1 : tensor.parameter->cols),
      outputs_(tensor.elements.size() / cols_ / tensor.parameter->matrices()),
      interleaves_(tensor.interleaves),
      col_stride_(outputs_) {
  if (tensor.layout != HfTensor::Layout::kFusedAdapterB) return;
  matrices_per_slab_ = col_stride_ = tensor.parameter->matrices();
  output_stride_ = cols_ * col_stride_;
}

Range StoredOrder::SlabOf(int64_t matrix) const {
  const int64_t size = matrices_per_slab_ * outputs_ * cols_;
  return Range{0, size}.Shifted(matrix / matrices_per_slab_ * size);
}

// In tiles, so that both sides stay in the cache.
template <typename Copy>
void StoredOrder::ForEachElement(int64_t matrix, Range rows, Copy copy) const {
  constexpr int64_t kTile = 32;
  for (int64_t tile = 0; tile < CeilDiv(cols_, kTile); ++tile) {
    const Range cols = Block(cols_, kTile, tile);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t ours = (row - rows.begin) * cols_;
      const int64_t stored =
          matrix % matrices_per_slab_ + StoredOutput(row) * output_stride_;
      for (int64_t col = cols.begin; col < cols.end; ++col)
        copy(ours + col, stored + col * col_stride_);
    }
  }
}

void StoredOrder::FromSlab(const char* slab, int64_t matrix, Range rows,
                           int64_t element_bytes, char* ours) const {
  ForEachElement(matrix, rows, [=](int64_t own, int64_t stored) {
    CopyElement(slab, stored, ours, own, element_bytes);
  });
}

void StoredOrder::ToSlab(const char* ours, int64_t matrix, Range rows,
                         int64_t element_bytes, char* slab) const {
  ForEachElement(matrix, rows, [=](int64_t own, int64_t stored) {
    CopyElement(ours, own, slab, stored, element_bytes);
  });
}

}  // namespace lockstep
