// Reads a file's tensors as our parameters have them: in our order, in FP32.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "base/mutex.h"
#include "model/hf_tensor.h"
#include "model/safetensors.h"
#include "worker/storage/hugging_face/stored_order.h"

namespace lockstep {

struct FileTensor {
  InputFile file;
  StoredTensor stored;
};

// A stored tensor, and its place in one of our parameters.
struct PlacedTensor {
  FileTensor found;
  DType dtype = DType::kF32;
  Range elements;
  std::optional<StoredOrder> order;        // Unless it is ours.
  std::optional<FileTensor> mxfp4_scales;  // `found` then has the blocks.
};

// It keeps the last slabs that it read a part of, since a transposed matrix is
// asked for in strips, and each of those is spread over all its bytes.
// Threading: any number of threads may read.
class TensorReader {
 public:
  // `elements` counts from the tensor's start, in our order. The tensor must
  // stay where it is while the reader lives.
  absl::Status Read(const PlacedTensor& tensor, Range elements, float* out);

 private:
  struct Slab {
    const PlacedTensor* tensor;
    Range bytes;
    std::shared_ptr<const std::string> contents;
  };

  absl::Status ReadRows(const PlacedTensor& tensor, const StoredOrder& order,
                        int64_t matrix, Range rows, float* out);
  absl::StatusOr<std::shared_ptr<const std::string>> KeptSlab(
      const PlacedTensor& tensor, Range bytes);

  Mutex mutex_;
  std::deque<Slab> slabs_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lockstep
