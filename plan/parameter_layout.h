// Where each parameter lies among the others.
#pragma once

#include <vector>

#include "base/dtype.h"
#include "model/description.h"

namespace lockstep {

// Parameters end to end. An extent includes padding, so that the next parameter
// is aligned. Ownership: borrows the description's parameters.
class ParameterLayout {
 public:
  // The trained ones, counted in elements. They lie in the order that backward
  // finishes their gradients, so that a bucket is a slice: the head, each
  // block's matrices from the last block to the first, every vector, then the
  // embeddings. The vectors are together because they alone have no weight
  // decay. Each matrix, and the vectors as a whole, divide by `shards`.
  static ParameterLayout OfTrained(const ModelDescription& model, int shards);
  // The others, counted in bytes: all that is outside the blocks' matrices, and
  // then each block's. Each matrix divides by `shards`.
  static ParameterLayout OfFrozen(const ModelDescription& model, DType compute,
                                  int shards);

  const std::vector<const Parameter*>& parameters() const {
    return parameters_;
  }
  Range ExtentOf(const Parameter& parameter) const {
    return extents_[parameter.index];
  }
  // Of a block's matrices; empty if it has none here.
  Range ExtentOfBlock(int block) const { return blocks_[block]; }
  int64_t size() const { return size_; }

 private:
  explicit ParameterLayout(const ModelDescription& model);

  void Append(const Parameter& parameter, int64_t size, int64_t end_multiple);

  std::vector<const Parameter*> parameters_;
  std::vector<Range> extents_;
  std::vector<Range> blocks_;
  int64_t size_ = 0;
};

// Whether sharded weights leave it with its owners until its block runs.
inline bool IsFetchedWithBlock(const Parameter& parameter) {
  return parameter.block >= 0 && !parameter.is_vector();
}

// Each of transformers' tensors is quantized alone, as bitsandbytes would.
// Experts' rows are whole blocks, so all of theirs are one part.
struct QuantizedPart {
  Range elements;
  // In bytes from the parameter's start.
  Range packed;
  Range scales;
};

std::vector<QuantizedPart> QuantizedPartsOf(const Parameter& parameter);
// For so many of a quantized parameter's elements.
int64_t ScaleBytesOf(const Parameter& parameter, int64_t elements);

// Of a parameter in the compute type, with its padding and LoRA's rows and
// columns.
inline int64_t StoredRowsOf(const Parameter& parameter) {
  return parameter.padded_rows + parameter.matrices() * parameter.lora_cols;
}
inline int64_t StoredElementsOf(const Parameter& parameter) {
  return StoredRowsOf(parameter) *
         StrideOf(parameter.cols, parameter.lora_cols);
}

}  // namespace lockstep
