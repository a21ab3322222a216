#include "kernels/cuda/attention/trial.h"

#include <cmath>

namespace lockstep::cuda {
namespace {

constexpr int64_t kAlignmentBytes = 256;  // That of an allocation.

// Two sound kernels differ by a few roundings of BF16. Judged over short runs,
// so that a fault in one corner is not averaged away.
bool Agree(const std::vector<std::byte>& ours,
           const std::vector<std::byte>& theirs, DType dtype) {
  constexpr int64_t kRun = 4096;
  constexpr double kTolerance = 0.02;
  std::vector<float> a(kRun);
  std::vector<float> b(kRun);
  const int64_t size = SizeOf(dtype);
  for (int64_t at = 0; at < std::ssize(ours); at += kRun * size) {
    const int64_t count = std::min(kRun, (std::ssize(ours) - at) / size);
    ConvertElements(&ours[at], dtype, a.data(), DType::kF32, count);
    ConvertElements(&theirs[at], dtype, b.data(), DType::kF32, count);
    float error = 0;
    float magnitude = 0;
    for (int64_t i = 0; i < count; ++i) {
      error += (a[i] - b[i]) * (a[i] - b[i]);
      magnitude += a[i] * a[i] + 1e-8F;
    }
    if (!(error <= kTolerance * kTolerance * magnitude)) return false;
  }
  return true;
}

}  // namespace

absl::StatusOr<std::unique_ptr<AttentionTrial>> AttentionTrial::Create(
    CudaDevice& device, const AttentionShape& shape) {
  const int64_t tokens = std::ssize(shape.positions);
  const Range q{0, shape.heads * shape.head_size};
  const Range k = Range{0, shape.key_heads * shape.head_size}.Shifted(q.end);
  const Range v = k.Shifted(k.size());
  alignas(kAlignmentBytes) static std::byte somewhere;
  const Tensor qkv = Tensor::Dense(&somewhere, shape.dtype, tokens, v.end);
  const Tensor out = Tensor::Dense(&somewhere, shape.dtype, tokens, q.end);
  return Create(device,
                {{qkv.Cols(q),
                  qkv.Cols(k),
                  qkv.Cols(v),
                  {},
                  shape.length,
                  shape.head_size,
                  shape.window,
                  out,
                  Tensor::Dense(&somewhere, DType::kF32, tokens, shape.heads),
                  UsualAttentionScale(shape.head_size)},
                 out,
                 qkv.Cols(q),
                 qkv.Cols(k),
                 qkv.Cols(v)},
                shape.positions);
}

absl::StatusOr<std::unique_ptr<AttentionTrial>> AttentionTrial::Create(
    CudaDevice& device, const AttentionBackward& like,
    std::span<const int32_t> positions) {
  std::unique_ptr<AttentionTrial> trial(new AttentionTrial(device));
  RETURN_IF_ERROR(trial->SetUp(like, positions));
  ASSIGN_OR_RETURN(trial->expected_, trial->Compute(*CreateBuiltinAttention()));
  return trial;
}

absl::Status AttentionTrial::Check(AttentionEngine& engine) {
  ASSIGN_OR_RETURN(const Results first, Compute(engine));
  ASSIGN_OR_RETURN(const Results again, Compute(engine));
  if (again != first) return DataLoss("its results change from run to run");
  if (!Agree(expected_[0], first[0], op_.d_q.dtype))
    return DataLoss("its output disagrees with the built-in engine's");
  if (!Agree(expected_[1], first[1], op_.d_q.dtype))
    return DataLoss("its gradients disagree with the built-in engine's");
  return absl::OkStatus();
}

absl::StatusOr<AttentionTimes> AttentionTrial::Time(AttentionEngine& engine,
                                                    int runs) {
  AttentionTimes times;
  ASSIGN_OR_RETURN(
      times.forward_seconds,
      bench_.Time([&] { return engine.Run(op_.forward, bench_.queue()); },
                  runs));
  ASSIGN_OR_RETURN(
      times.backward_seconds,
      bench_.Time([&] { return engine.Run(op_, bench_.queue()); }, runs));
  return times;
}

absl::Status AttentionTrial::SetUp(const AttentionBackward& like,
                                   std::span<const int32_t> positions) {
  const AttentionForward& in = like.forward;
  const int64_t tokens = in.q.rows;
  // Field by field, so that no pointer of `like` can stay behind.
  op_ = {{in.q,
          in.k,
          in.v,
          {},
          in.sequence_length,
          in.head_size,
          in.window,
          in.out,
          in.log_sum_exp,
          in.scale},
         like.d_out,
         like.d_q,
         like.d_k,
         like.d_v};
  AttentionForward& forward = op_.forward;
  RETURN_IF_ERROR(Realize({&forward.q, &forward.k, &forward.v}));
  RETURN_IF_ERROR(Realize({&op_.d_q, &op_.d_k, &op_.d_v}));
  for (Tensor* tensor : {&forward.out, &forward.log_sum_exp, &op_.d_out})
    RETURN_IF_ERROR(Realize({tensor}));
  ASSIGN_OR_RETURN(forward.positions, bench_.Zeros(DType::kI32, 1, tokens));
  ASSIGN_OR_RETURN(op_.workspace,
                   bench_.Zeros(DType::kF32, tokens,
                                like.workspace.present() ? like.workspace.cols
                                                         : 2 * in.q.cols));
  ASSIGN_OR_RETURN(dense_results_[0],
                   bench_.Zeros(in.q.dtype, tokens, in.q.cols));
  ASSIGN_OR_RETURN(dense_results_[1],
                   bench_.Zeros(in.q.dtype, tokens, in.q.cols + 2 * in.k.cols));
  bench_.stream().Copy(positions.data(), forward.positions.data,
                       forward.positions.bytes());
  return bench_.stream().Synchronize();
}

// Points the tensors at random values. Those that were columns of one matrix,
// from left to right, stay so.
absl::Status AttentionTrial::Realize(std::initializer_list<Tensor*> tensors) {
  Tensor leftmost;  // As it was.
  std::byte* moved_to = nullptr;
  for (Tensor* tensor : tensors) {
    const int64_t size = SizeOf(tensor->dtype);
    if (!leftmost.present() || tensor->stride != leftmost.stride ||
        tensor->data < leftmost.data ||
        tensor->At(0, tensor->cols) > leftmost.At(1)) {
      const auto skipped_bytes = static_cast<int64_t>(
          reinterpret_cast<uintptr_t>(tensor->data) % kAlignmentBytes);
      ASSIGN_OR_RETURN(
          const Tensor memory,
          bench_.Normal(tensor->dtype, 1,
                        tensor->rows * tensor->stride + skipped_bytes / size));
      leftmost = *tensor;
      moved_to = memory.data + skipped_bytes;
    }
    tensor->data = moved_to + (tensor->data - leftmost.data);
  }
  return absl::OkStatus();
}

absl::StatusOr<AttentionTrial::Results> AttentionTrial::Compute(
    AttentionEngine& engine) {
  Stream& stream = bench_.stream();
  for (const Tensor& written : {op_.forward.out, op_.forward.log_sum_exp,
                                op_.d_q, op_.d_k, op_.d_v, op_.workspace})
    stream.Run(Zero{written});
  RETURN_IF_ERROR(engine.Run(op_.forward, bench_.queue()));
  RETURN_IF_ERROR(engine.Run(op_, bench_.queue()));
  stream.Run(Convert{op_.forward.out, dense_results_[0]});
  int64_t col = 0;
  for (const Tensor& gradient : {op_.d_q, op_.d_k, op_.d_v}) {
    stream.Run(
        Convert{gradient, dense_results_[1].Cols({col, col + gradient.cols})});
    col += gradient.cols;
  }
  Results results;
  for (size_t i = 0; i < results.size(); ++i) {
    results[i].resize(dense_results_[i].bytes());
    stream.Copy(dense_results_[i].data, results[i].data(),
                std::ssize(results[i]));
  }
  RETURN_IF_ERROR(stream.Synchronize());
  return results;
}

}  // namespace lockstep::cuda
