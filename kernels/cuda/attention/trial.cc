#include "kernels/cuda/attention/trial.h"

#include <cmath>

namespace lockstep::cuda {
namespace {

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
  std::unique_ptr<AttentionTrial> trial(new AttentionTrial(device));
  RETURN_IF_ERROR(trial->SetUp(shape));
  ASSIGN_OR_RETURN(trial->expected_, trial->Compute(*CreateBuiltinAttention()));
  return trial;
}

absl::Status AttentionTrial::Check(AttentionEngine& engine) {
  ASSIGN_OR_RETURN(const Results first, Compute(engine));
  ASSIGN_OR_RETURN(const Results again, Compute(engine));
  if (again != first) return DataLoss("its results change from run to run");
  if (!Agree(expected_[0], first[0], d_qkv_.dtype))
    return DataLoss("its output disagrees with the built-in engine's");
  if (!Agree(expected_[1], first[1], d_qkv_.dtype))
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

absl::Status AttentionTrial::SetUp(const AttentionShape& shape) {
  const int64_t tokens = std::ssize(shape.positions);
  const Range q{0, shape.heads * shape.head_size};
  const Range k = Range{0, shape.key_heads * shape.head_size}.Shifted(q.end);
  const Range v = k.Shifted(k.size());
  ASSIGN_OR_RETURN(const Tensor qkv, bench_.Normal(shape.dtype, tokens, v.end));
  ASSIGN_OR_RETURN(const Tensor d_out,
                   bench_.Normal(shape.dtype, tokens, q.size()));
  ASSIGN_OR_RETURN(const Tensor positions,
                   bench_.Zeros(DType::kI32, 1, tokens));
  ASSIGN_OR_RETURN(const Tensor out,
                   bench_.Zeros(shape.dtype, tokens, q.size()));
  ASSIGN_OR_RETURN(d_qkv_, bench_.Zeros(shape.dtype, tokens, v.end));
  ASSIGN_OR_RETURN(const Tensor log_sum_exp,
                   bench_.Zeros(DType::kF32, tokens, shape.heads));
  ASSIGN_OR_RETURN(const Tensor workspace,
                   bench_.Zeros(DType::kF32, tokens, 2 * q.size()));
  op_ = {{qkv.Cols(q), qkv.Cols(k), qkv.Cols(v), positions, shape.length,
          shape.head_size, shape.window, out, log_sum_exp,
          UsualAttentionScale(shape.head_size)},
         d_out,
         d_qkv_.Cols(q),
         d_qkv_.Cols(k),
         d_qkv_.Cols(v),
         workspace};
  bench_.stream().Copy(shape.positions.data(), positions.data,
                       positions.bytes());
  return bench_.stream().Synchronize();
}

absl::StatusOr<AttentionTrial::Results> AttentionTrial::Compute(
    AttentionEngine& engine) {
  Stream& stream = bench_.stream();
  const Tensor& out = op_.forward.out;
  for (const Tensor& written :
       {out, op_.forward.log_sum_exp, d_qkv_, op_.workspace})
    stream.Run(Zero{written});
  RETURN_IF_ERROR(engine.Run(op_.forward, bench_.queue()));
  RETURN_IF_ERROR(engine.Run(op_, bench_.queue()));
  Results results = {std::vector<std::byte>(out.bytes()),
                     std::vector<std::byte>(d_qkv_.bytes())};
  stream.Copy(out.data, results[0].data(), out.bytes());
  stream.Copy(d_qkv_.data, results[1].data(), d_qkv_.bytes());
  RETURN_IF_ERROR(stream.Synchronize());
  return results;
}

}  // namespace lockstep::cuda
