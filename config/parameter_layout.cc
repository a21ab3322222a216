#include "config/parameter_layout.h"

#include <fmt/core.h>

namespace lockstep {
namespace {

// 256 bytes of BF16, which is the alignment that cuBLASLt assumes.
constexpr int64_t kAlignmentElements = 128;

}  // namespace

std::string BlockPrefix(int block) { return fmt::format("blocks.{}.", block); }

QkvColumns::QkvColumns(const v1::ModelShape& shape) {
  const int64_t key_width =
      int64_t{shape.key_value_heads()} * shape.head_size();
  q = {0, int64_t{shape.heads()} * shape.head_size()};
  k = {q.end, q.end + key_width};
  v = {k.end, k.end + key_width};
}

int64_t MlpInputWidth(const v1::ModelShape& shape) {
  return int64_t{shape.mlp_width()} *
         (shape.activation() == v1::ModelShape::ACTIVATION_SWIGLU ? 2 : 1);
}

int64_t PaddedVocabSize(const v1::ModelShape& shape) {
  return RoundUp(shape.vocab_size(), 64);
}

ParameterLayout::ParameterLayout(const v1::ModelShape& shape) {
  const int64_t width = shape.width();
  const QkvColumns qkv(shape);
  if (!shape.tied_head())
    Add("head.weight", shape.vocab_size(), width, PaddedVocabSize(shape));
  for (int i = shape.layers() - 1; i >= 0; --i) {
    AddMatrix(BlockPrefix(i) + "mlp_out", width, shape.mlp_width());
    AddMatrix(BlockPrefix(i) + "mlp_in", MlpInputWidth(shape), width);
    AddMatrix(BlockPrefix(i) + "attention_out", width, qkv.q.size());
    AddMatrix(BlockPrefix(i) + "qkv", qkv.v.end, width);
  }
  vectors_.begin = buffer_size();
  AddNorm("final_norm", shape);
  for (int i = shape.layers() - 1; i >= 0; --i)
    AddBlockVectors(BlockPrefix(i), shape);
  vectors_.end = buffer_size();
  if (!shape.has_rope()) AddMatrix("positions", shape.max_positions(), width);
  Add("tokens.weight", shape.vocab_size(), width, PaddedVocabSize(shape));
}

const Parameter* ParameterLayout::Find(const std::string& name) const {
  const auto found = index_by_name_.find(name);
  return found == index_by_name_.end() ? nullptr : &parameters_[found->second];
}

int64_t ParameterLayout::parameter_count() const {
  int64_t count = 0;
  for (const Parameter& parameter : parameters_) count += parameter.size();
  return count;
}

void ParameterLayout::Add(std::string name, int64_t rows, int64_t cols,
                          int64_t padded_rows) {
  const int64_t begin = parameters_.empty() ? 0 : buffer_size();
  index_by_name_[name] = parameters_.size();
  parameters_.push_back(
      {.name = std::move(name),
       .rows = rows,
       .cols = cols,
       .is_matrix = true,
       .padded_rows = padded_rows,
       .extent = {begin,
                  begin + RoundUp(padded_rows * cols, kAlignmentElements)}});
}

void ParameterLayout::AddMatrix(const std::string& layer, int64_t rows,
                                int64_t cols) {
  Add(layer + ".weight", rows, cols, rows);
}

void ParameterLayout::AddVector(std::string name, int64_t size) {
  Add(std::move(name), 1, size, 1);
  parameters_.back().is_matrix = false;
}

void ParameterLayout::AddNorm(const std::string& layer,
                              const v1::ModelShape& shape) {
  AddVector(layer + ".weight", shape.width());
  if (shape.norm() == v1::ModelShape::NORM_LAYER)
    AddVector(layer + ".bias", shape.width());
}

void ParameterLayout::AddBlockVectors(const std::string& block,
                                      const v1::ModelShape& shape) {
  if (shape.mlp_bias()) {
    AddVector(block + "mlp_out.bias", shape.width());
    AddVector(block + "mlp_in.bias", MlpInputWidth(shape));
  }
  AddNorm(block + "mlp_norm", shape);
  if (shape.attention_output_bias())
    AddVector(block + "attention_out.bias", shape.width());
  if (shape.qk_norm()) {
    AddVector(block + "q_norm.weight", shape.head_size());
    AddVector(block + "k_norm.weight", shape.head_size());
  }
  if (shape.qkv_bias()) AddVector(block + "qkv.bias", QkvColumns(shape).v.end);
  AddNorm(block + "attention_norm", shape);
}

}  // namespace lockstep
