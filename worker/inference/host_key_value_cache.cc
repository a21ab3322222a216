#include "worker/inference/host_key_value_cache.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace lockstep {
namespace {

// Replaces the rows of `to` from `first_row` on.
void DownloadRows(const Tensor& from, int64_t first_row, std::vector<float>& to,
                  Stream& stream) {
  std::vector<std::byte> bytes(from.At(from.rows - 1, from.cols) - from.data);
  stream.Copy(from.data, bytes.data(), std::ssize(bytes));
  stream.Synchronize().IgnoreError();
  to.resize((first_row + from.rows) * from.cols);
  for (int64_t row = 0; row < from.rows; ++row)
    ConvertElements(&bytes[from.At(row) - from.data], from.dtype,
                    &to[(first_row + row) * from.cols], DType::kF32, from.cols);
}

void UploadRows(const std::vector<float>& from, const Tensor& to,
                Stream& stream) {
  std::vector<std::byte> bytes(to.bytes());
  ConvertElements(from.data(), DType::kF32, bytes.data(), to.dtype, to.size());
  const int64_t row_bytes = to.cols * SizeOf(to.dtype);
  for (int64_t row = 0; row < to.rows; ++row)
    stream.Copy(&bytes[row * row_bytes], to.At(row), row_bytes);
  stream.Synchronize().IgnoreError();
}

// One head of one token. `keys` and `values` start at that head's columns.
void AttendOneHead(const AttentionForward& op, Range seen, const float* query,
                   const float* keys, const float* values, float* out) {
  std::vector<float> weights;
  weights.reserve(seen.size());
  for (int64_t token = seen.begin; token < seen.end; ++token)
    weights.push_back(op.scale *
                      std::transform_reduce(query, query + op.head_size,
                                            keys + token * op.k.cols, 0.0F));
  const float largest = std::ranges::max(weights);
  for (float& weight : weights) weight = std::exp(weight - largest);
  const float total = std::reduce(weights.begin(), weights.end());
  for (int64_t token = seen.begin; token < seen.end; ++token) {
    const float share = weights[token - seen.begin] / total;
    for (int64_t i = 0; i < op.head_size; ++i)
      out[i] += share * values[token * op.v.cols + i];
  }
}

}  // namespace

void HostKeyValueCache::Attend(const AttentionLayer& layer,
                               const AttentionForward& op, Stream& stream) {
  Entries& entries = layers_[&layer];
  DownloadRows(op.k, kept_, entries.keys, stream);
  DownloadRows(op.v, kept_, entries.values, stream);
  if (kept_ == 0) return stream.Run(op);
  std::vector<float> queries;
  DownloadRows(op.q, 0, queries, stream);
  std::vector<float> out(queries.size());
  const int64_t group = op.q.cols / op.k.cols;
  for (int64_t row = 0; row < op.q.rows; ++row) {
    const int64_t end = kept_ + row + 1;
    const Range seen{op.window > 0 ? std::max<int64_t>(0, end - op.window) : 0,
                     end};
    for (int64_t head = 0; head < op.q.cols / op.head_size; ++head) {
      const int64_t own = row * op.q.cols + head * op.head_size;
      const int64_t shared = head / group * op.head_size;
      AttendOneHead(op, seen, &queries[own], &entries.keys[shared],
                    &entries.values[shared], &out[own]);
    }
  }
  UploadRows(out, op.out, stream);
}

}  // namespace lockstep
