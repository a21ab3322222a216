#include "worker/storage/hugging_face/stored_order.h"

#include <cstring>

namespace lockstep {
namespace {

// A constant size compiles to one move.
void CopyRun(const char* from, int64_t from_index, char* to, int64_t to_index,
             int64_t count, int64_t element_bytes) {
  if (count > 1) {
    std::memcpy(to + element_bytes * to_index,
                from + element_bytes * from_index, count * element_bytes);
  } else if (element_bytes == 2) {
    std::memcpy(to + 2 * to_index, from + 2 * from_index, 2);
  } else {
    std::memcpy(to + 4 * to_index, from + 4 * from_index, 4);
  }
}

}  // namespace

StoredOrder::StoredOrder(const HfTensor& tensor)
    : cols_(tensor.parameter->is_vector() ? 1 : tensor.parameter->cols),
      outputs_(tensor.elements.size() / cols_ / tensor.parameter->matrices()),
      interleaving_(tensor.interleaving),
      col_stride_(outputs_) {
  using enum HfTensor::Layout;
  if (tensor.layout == kTransposed || tensor.layout == kFusedExperts) return;
  if (tensor.layout == kFusedAdapterB)
    matrices_per_slab_ = tensor.parameter->matrices();
  col_stride_ = matrices_per_slab_;
  output_stride_ = cols_ * col_stride_;
}

Range StoredOrder::SlabOf(int64_t matrix) const {
  const int64_t size = matrices_per_slab_ * outputs_ * cols_;
  return Range{0, size}.Shifted(matrix / matrices_per_slab_ * size);
}

// In tiles, so that both sides stay in the cache.
template <typename Copy>
void StoredOrder::ForEachRun(int64_t matrix, Range rows, Copy copy) const {
  constexpr int64_t kTile = 32;
  if (col_stride_ == 1) {
    for (int64_t row = rows.begin; row < rows.end; ++row)
      copy((row - rows.begin) * cols_, StoredOutput(row) * cols_, cols_);
    return;
  }
  for (int64_t tile = 0; tile < CeilDiv(cols_, kTile); ++tile) {
    const Range cols = Block(cols_, kTile, tile);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t ours = (row - rows.begin) * cols_;
      const int64_t stored =
          matrix % matrices_per_slab_ + StoredOutput(row) * output_stride_;
      for (int64_t col = cols.begin; col < cols.end; ++col)
        copy(ours + col, stored + col * col_stride_, 1);
    }
  }
}

void StoredOrder::FromSlab(const char* slab, int64_t matrix, Range rows,
                           int64_t element_bytes, char* ours) const {
  ForEachRun(matrix, rows, [=](int64_t own, int64_t stored, int64_t count) {
    CopyRun(slab, stored, ours, own, count, element_bytes);
  });
}

void StoredOrder::ToSlab(const char* ours, int64_t matrix, Range rows,
                         int64_t element_bytes, char* slab) const {
  ForEachRun(matrix, rows, [=](int64_t own, int64_t stored, int64_t count) {
    CopyRun(ours, own, slab, stored, count, element_bytes);
  });
}

}  // namespace lockstep
