#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "base/arithmetic.h"

namespace lockstep {

enum class ParameterRole : uint8_t {
  kLinear,   // [outputs, inputs]
  kAdapter,  // LoRA's A or B.
  kTable,    // Embeddings, looked up by row.
  kGain,
  kBias,
};

enum class Storage : uint8_t {
  kTrainable,
  kFrozen,  // In the job's precision, with no gradient or optimizer state.
  kNf4,     // The same, in 4 bits.
  kMxfp4,
};

// The values of a model that starts from nothing.
struct Initializer {
  enum class Kind : uint8_t { kConstant, kNormal, kUniform, kLogOfUniform };

  Kind kind = Kind::kConstant;
  double scale = 0;  // The constant, the deviation, or the bound.
  int64_t zero_row = -1;
};

struct Parameter;

// A trained rectangle of a frozen parameter. It is a parameter of its own, and
// is copied into place before the frozen one is used. Experts all have the
// same rectangle.
struct Overlay {
  const Parameter* parameter = nullptr;
  Range rows;
  Range cols;
};

// A vector is one row. Experts' matrices, or vectors, follow one another.
struct Parameter {
  int64_t size() const { return rows * cols; }
  int64_t matrices() const { return std::max<int64_t>(1, experts); }
  // Of one expert, or of a layer that has none.
  int64_t outputs() const { return (is_vector() ? cols : rows) / matrices(); }
  // Those of some of its outputs.
  Range ElementsOf(Range some) const {
    return is_vector() ? some : Range{some.begin * cols, some.end * cols};
  }
  // Or the embedding that is tied to it.
  bool is_head() const { return has_row_for_each_token && is_multiplied; }
  bool is_quantized() const { return storage >= Storage::kNf4; }
  bool is_vector() const {
    return role == ParameterRole::kGain || role == ParameterRole::kBias;
  }
  // Whether backward finishes its gradient in one stretch. Vectors and tables
  // count as finished only when the whole pass is.
  bool has_transient_gradient() const {
    return role == ParameterRole::kLinear || role == ParameterRole::kAdapter;
  }
  // Whether some of it trains.
  bool needs_gradient() const {
    return storage == Storage::kTrainable || !overlays.empty();
  }

  // Checkpoints store it under this name: "blocks.3.qkv.weight".
  std::string name;
  ParameterRole role = ParameterRole::kLinear;
  Storage storage = Storage::kTrainable;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t experts = 0;
  // The vocabulary's rows are padded with zeros that never get a gradient.
  int64_t padded_rows = 0;
  bool has_row_for_each_token = false;
  // A matmul writes all of its gradient. Not so a table that is only looked up.
  bool is_multiplied = false;
  // Or another gate on experts. It is never quantized, and "all-linear" leaves
  // it out.
  bool is_router = false;
  bool is_constant = false;  // Stored with the weights, but never trained.
  Initializer initializer;

  int index = 0;   // In the description's list.
  int block = -1;  // -1 outside the blocks.
  int stage = 0;   // Its layer's place in the forward pass.
  // Its branch's place in the block, if that can run in tiles. Otherwise -1.
  int tokenwise_branch = -1;

  // The outputs of each of transformers' modules that it fuses.
  std::vector<Range> parts;
  std::vector<Overlay> overlays;
  // LoRA widens a matrix W by so many columns and rows, to [[W, B], [A, 0]].
  int64_t lora_cols = 0;
  float adapter_scale = 1;
  // For an overlay that replaces some of a frozen parameter's own elements, or
  // of each expert's.
  const Parameter* slice_of = nullptr;
  int64_t slice_begin = 0;
  // For the rows of the shape's trained_tokens, which learn faster.
  bool has_raised_rate = false;
};

// With LoRA's columns, a matrix's rows stay as aligned as they were without.
constexpr int64_t StrideOf(int64_t cols, int64_t lora_cols) {
  return cols + RoundUp(lora_cols, 64);
}

}  // namespace lockstep
