#include "kernels/cuda/attention_trial.h"

#include <cmath>
#include <vector>

#include "base/random.h"

namespace lockstep::cuda {
namespace {

class Trial {
 public:
  Trial(CudaDevice& device, const AttentionShape& shape)
      : device_(device),
        shape_(shape),
        tokens_(shape.sequences * shape.length),
        stream_(device.CreateStream(StreamRole::kCompute)) {}

  absl::Status SetUp() {
    const Range q{0, shape_.heads * shape_.head_size};
    const Range k =
        Range{0, shape_.key_heads * shape_.head_size}.Shifted(q.end);
    const Range v = k.Shifted(k.size());
    ASSIGN_OR_RETURN(const Tensor qkv, NewRandom(v.end));
    ASSIGN_OR_RETURN(const Tensor d_out, NewRandom(q.size()));
    ASSIGN_OR_RETURN(const Tensor positions, NewPositions());
    ASSIGN_OR_RETURN(out_, New(shape_.dtype, q.size()));
    ASSIGN_OR_RETURN(d_qkv_, New(shape_.dtype, v.end));
    ASSIGN_OR_RETURN(const Tensor log_sum_exp, New(DType::kF32, shape_.heads));
    ASSIGN_OR_RETURN(const Tensor workspace, New(DType::kF32, 2 * q.size()));
    op_ = {{qkv.Cols(q), qkv.Cols(k), qkv.Cols(v), positions, shape_.length,
            shape_.head_size, shape_.window, out_, log_sum_exp},
           d_out,
           d_qkv_.Cols(q),
           d_qkv_.Cols(k),
           d_qkv_.Cols(v),
           workspace};
    return absl::OkStatus();
  }

  // The output and the gradients.
  using Results = std::array<std::vector<std::byte>, 2>;

  absl::StatusOr<Results> Compute(AttentionEngine& engine) {
    stream_->Run(Zero{out_});
    stream_->Run(Zero{d_qkv_});
    RETURN_IF_ERROR(Run(engine));
    Results results = {std::vector<std::byte>(out_.bytes()),
                       std::vector<std::byte>(d_qkv_.bytes())};
    stream_->Copy(out_.data, results[0].data(), out_.bytes());
    stream_->Copy(d_qkv_.data, results[1].data(), d_qkv_.bytes());
    RETURN_IF_ERROR(stream_->Synchronize());
    return results;
  }

  absl::StatusOr<double> Time(AttentionEngine& engine) {
    constexpr int kRuns = 3;
    const auto start = device_.CreateTimedEvent();
    const auto end = device_.CreateTimedEvent();
    // The host queues the rest while this one runs, as it would in a step.
    RETURN_IF_ERROR(Run(engine));
    stream_->Record(*start);
    for (int i = 0; i < kRuns; ++i) RETURN_IF_ERROR(Run(engine));
    stream_->Record(*end);
    RETURN_IF_ERROR(stream_->Synchronize());
    return end->SecondsSince(*start) / kRuns;
  }

 private:
  // Not through the stream, where a refusal would stick.
  absl::Status Run(AttentionEngine& engine) {
    const Queue& queue = static_cast<CudaStream&>(*stream_).queue();
    RETURN_IF_ERROR(engine.Run(op_.forward, queue));
    return engine.Run(op_, queue);
  }

  absl::StatusOr<Tensor> New(DType dtype, int64_t cols) {
    ASSIGN_OR_RETURN(Memory memory,
                     device_.Allocate(tokens_ * cols * SizeOf(dtype)));
    return Tensor::Dense(memory_.emplace_back(std::move(memory)).get(), dtype,
                         tokens_, cols);
  }

  // Drawing every value would take seconds, so they repeat with a prime period.
  absl::StatusOr<Tensor> NewRandom(int64_t cols) {
    constexpr int64_t kPeriod = 100'003;
    ASSIGN_OR_RETURN(const Tensor tensor, New(shape_.dtype, cols));
    const int64_t count = std::min(kPeriod, tensor.size());
    std::vector<std::byte> bytes(count * SizeOf(shape_.dtype));
    for (int64_t i = 0; i < count; ++i)
      StoreElement(bytes.data(), shape_.dtype, i, random_.Normal());
    stream_->Copy(bytes.data(), tensor.data, std::ssize(bytes));
    for (int64_t done = std::ssize(bytes); done < tensor.bytes(); done *= 2) {
      stream_->Copy(tensor.data, tensor.data + done,
                    std::min(done, tensor.bytes() - done));
    }
    RETURN_IF_ERROR(stream_->Synchronize());
    return tensor;
  }

  absl::StatusOr<Tensor> NewPositions() {
    ASSIGN_OR_RETURN(const Tensor column, New(DType::kI32, 1));
    std::vector<int32_t> positions(tokens_);
    for (int64_t i = 0; i < tokens_; ++i)
      positions[i] = static_cast<int32_t>(i % shape_.length);
    stream_->Copy(positions.data(), column.data, column.bytes());
    RETURN_IF_ERROR(stream_->Synchronize());
    return Tensor::Dense(column.data, DType::kI32, 1, tokens_);
  }

  CudaDevice& device_;
  const AttentionShape shape_;
  const int64_t tokens_;
  Random random_{1};
  std::vector<Memory> memory_;
  std::unique_ptr<Stream> stream_;
  Tensor out_;
  Tensor d_qkv_;
  AttentionBackward op_;
};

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

absl::StatusOr<AttentionTimes> TryAttention(CudaDevice& device,
                                            AttentionEngine& rival,
                                            const AttentionShape& shape) {
  Trial trial(device, shape);
  RETURN_IF_ERROR(trial.SetUp());
  const auto builtin = CreateBuiltinAttention();
  ASSIGN_OR_RETURN(const Trial::Results theirs, trial.Compute(rival));
  ASSIGN_OR_RETURN(const Trial::Results again, trial.Compute(rival));
  if (again != theirs)
    return FailedPrecondition("its results change from run to run");
  ASSIGN_OR_RETURN(const Trial::Results ours, trial.Compute(*builtin));
  if (!Agree(ours[0], theirs[0], shape.dtype))
    return FailedPrecondition("its output disagrees with our kernel's");
  if (!Agree(ours[1], theirs[1], shape.dtype))
    return FailedPrecondition("its gradients disagree with our kernel's");
  AttentionTimes times;
  ASSIGN_OR_RETURN(times.builtin_seconds, trial.Time(*builtin));
  ASSIGN_OR_RETURN(times.rival_seconds, trial.Time(rival));
  return times;
}

}  // namespace lockstep::cuda
