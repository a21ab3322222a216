// The order of a tensor's elements in a file, where that is not ours.
#pragma once

#include <cstdint>

#include "model/hf_tensor.h"

namespace lockstep {

// We have a matrix of [outputs, cols] for each expert, or just one. The file
// has slabs, each of which holds a whole number of them.
class StoredOrder {
 public:
  explicit StoredOrder(const HfTensor& tensor);

  int64_t outputs() const { return outputs_; }
  int64_t cols() const { return cols_; }
  // Among the tensor's elements, in either order.
  Range SlabOf(int64_t matrix) const;
  int64_t StoredOutput(int64_t output) const {
    const auto [run, starts_with_second] = interleaving_;
    if (run == 0) return output;
    const int64_t half = outputs_ / 2;
    const int64_t within = output % half;
    const bool comes_first = (output >= half) == starts_with_second;
    return within + within / run * run + (comes_first ? 0 : run);
  }

  // Both copy some of a matrix's rows, of elements that have 2 or 4 bytes.
  void FromSlab(const char* slab, int64_t matrix, Range rows,
                int64_t element_bytes, char* ours) const;
  void ToSlab(const char* ours, int64_t matrix, Range rows,
              int64_t element_bytes, char* slab) const;

 private:
  template <typename Copy>
  void ForEachRun(int64_t matrix, Range rows, Copy copy) const;

  int64_t cols_;
  int64_t outputs_;
  Interleaving interleaving_;
  int64_t matrices_per_slab_ = 1;
  int64_t output_stride_ = 1;
  int64_t col_stride_;
};

}  // namespace lockstep
