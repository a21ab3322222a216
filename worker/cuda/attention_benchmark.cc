#include "worker/cuda/attention_benchmark.h"

#include <array>
#include <map>
#include <set>

#include "base/stopwatch.h"
#include "kernels/cuda/attention/cudnn_plan.h"
#include "plan/head_split.h"
#include "plan/memory_plan.h"
#include "worker/cuda/dry_warm_up.h"
#include "worker/engine/context/sequence_part.h"
#include "worker/engine/worker_plan.h"
#include "worker/self_test.h"

namespace lockstep {
namespace {

// What will be free once the job has started. The plan's allowance for CUDA's
// own memory includes the least of it.
absl::StatusOr<int64_t> SpareBytes(const v1::ResolvedJob& job,
                                   const cuda::CudaDevice& device) {
  constexpr int64_t kLeastBytes = int64_t{512} << 20;
  constexpr int64_t kNcclAndGraphBytes = int64_t{2} << 30;
  ASSIGN_OR_RETURN(int64_t bytes, device.FreeBytes());
  bytes -= WorkerPlan(ModelDescription(job), WorkloadOf(job.spec())).bytes();
  return std::max(kLeastBytes, bytes - kNcclAndGraphBytes);
}

// Those that differ in anything that an engine could plan for. Their memory is
// gone.
class DistinctOps {
 public:
  void Add(const AttentionForward& op) {
    forward_.try_emplace(KeyOf(op, op), op);
  }
  void Add(const AttentionBackward& op) {
    backward_.try_emplace(KeyOf(op, op.forward), op);
    with_backward_.insert(KeyOf(op.forward, op.forward));
  }

  // Those with the most tokens first. A trial runs both passes, so a layer
  // without a backward one is given one.
  std::vector<AttentionBackward> Ops() const {
    std::vector<AttentionBackward> ops;
    ops.reserve(backward_.size() + forward_.size());
    for (const auto& [key, op] : backward_) ops.push_back(op);
    for (const auto& [key, op] : forward_) {
      if (!with_backward_.contains(key))
        ops.push_back({op, op.out, op.q, op.k, op.v});
    }
    std::ranges::stable_sort(
        ops, std::greater(),
        [](const AttentionBackward& op) { return op.d_q.rows; });
    return ops;
  }

 private:
  using Key = std::pair<std::vector<int64_t>, float>;

  template <typename Attention>
  static Key KeyOf(const Attention& op, const AttentionForward& forward) {
    std::vector<int64_t> sizes = {forward.sequence_length, forward.head_size,
                                  forward.window};
    for (const Tensor& t : cuda::OperandsOf(op))
      sizes.insert(sizes.end(), {t.rows, t.cols, t.stride});
    return {sizes, forward.scale};
  }

  std::map<Key, AttentionForward> forward_;
  std::map<Key, AttentionBackward> backward_;
  std::set<Key> with_backward_;
};

class AttentionRecorder final : public DryRunStream {
 public:
  explicit AttentionRecorder(DistinctOps& distinct) : ops_(distinct) {}

  void Run(const Op& op) override {
    if (const auto* forward = std::get_if<AttentionForward>(&op))
      ops_.Add(*forward);
    if (const auto* backward = std::get_if<AttentionBackward>(&op))
      ops_.Add(*backward);
  }

 private:
  DistinctOps& ops_;
};

AttentionBackward WithTokens(AttentionBackward op, int64_t tokens) {
  AttentionForward& in = op.forward;
  for (Tensor* t : {&in.q, &in.k, &in.v, &in.out, &in.log_sum_exp, &op.d_out,
                    &op.d_q, &op.d_k, &op.d_v})
    t->rows = tokens;
  return op;
}

absl::StatusOr<std::vector<AttentionBackward>> AttentionOpsOf(
    const v1::ResolvedJob& job, bool packed) {
  const Workload work = WorkloadOf(job.spec());
  DistinctOps distinct;
  const auto recorder = [&] {
    return std::make_unique<AttentionRecorder>(distinct);
  };
  RETURN_IF_ERROR(DryRunWarmUp(job, DryRunRank::kFirst, recorder));
  if (job.spec().training().global_batch_size() % work.data_ranks() != 0)
    RETURN_IF_ERROR(DryRunWarmUp(job, DryRunRank::kLast, recorder));
  // Packed pairs fill any number of rows, and a plan for the most serves all.
  if (packed) {
    for (const AttentionBackward& op : distinct.Ops())
      distinct.Add(WithTokens(op, work.micro_batch_size * work.sequence_length *
                                      work.context_parallel));
  }
  return distinct.Ops();
}

// A layer whose heads are split counts once for each round.
int64_t LayersLike(const AttentionForward& op, const v1::ModelShape& shape,
                   const Workload& work) {
  int64_t count = 0;
  for (const AttentionSpec& layer :
       Architecture::Of(shape).All<AttentionSpec>()) {
    const HeadSplit split = HeadSplit::ForAttention(
        layer.heads, layer.key_value_heads, layer.head_size, work);
    if (layer.window == op.window && layer.head_size == op.head_size &&
        split.heads_of_part() * op.head_size == op.q.cols &&
        split.key_heads_of_part() * op.head_size == op.k.cols)
      count += split.rounds();
  }
  return count;
}

// Attention runs on all of a split row's parts, and so on their padding.
std::vector<int32_t> WithPadding(const std::vector<int32_t>& positions,
                                 const Workload& work) {
  const SequencePart padded{work.whole_length(),
                            work.sequence_length * work.context_parallel};
  const int64_t rows = std::ssize(positions) / padded.whole_length;
  std::vector<int32_t> result(rows * padded.length);
  padded.Take(positions.data(), rows, 0, result.data());
  return result;
}

}  // namespace

absl::StatusOr<AttentionBenchmark> AttentionBenchmark::Create(
    const v1::ResolvedJob& job, cuda::AttentionKind kind,
    cuda::CudaDevice& device, std::vector<int32_t> packed_positions) {
  const Stopwatch stopwatch;
  AttentionBenchmark benchmark(job, device);
  if (!packed_positions.empty())
    benchmark.needs_.packed_documents =
        std::max<int64_t>(1, std::ranges::count(packed_positions, 1));
  ASSIGN_OR_RETURN(benchmark.needs_.spare_bytes, SpareBytes(job, device));
  ASSIGN_OR_RETURN(const std::vector<AttentionBackward> ops,
                   AttentionOpsOf(job, !packed_positions.empty()));
  const Workload work = WorkloadOf(job.spec());
  std::vector<int32_t> positions = work.splits_sequences()
                                       ? WithPadding(packed_positions, work)
                                       : std::move(packed_positions);
  std::set<std::array<int64_t, 4>> timed;
  for (const AttentionBackward& op : ops) {
    if (cuda::AttentionKind::Of(op.forward) != kind) continue;
    for (auto i = std::ssize(positions); i < op.d_q.rows; ++i)
      positions.push_back(static_cast<int32_t>(i % op.forward.sequence_length));
    ASSIGN_OR_RETURN(auto trial,
                     cuda::AttentionTrial::Create(device, op, positions));
    Shape& shape =
        benchmark.shapes_.emplace_back(Shape{.trial = std::move(trial)});
    const AttentionForward& in = op.forward;
    if (!timed.insert({in.window, in.head_size, in.q.cols, in.k.cols}).second)
      continue;
    shape.layers = LayersLike(in, job.shape(), work);
    if (job.has_teacher())
      shape.teacher_layers = LayersLike(in, job.teacher().shape(), work);
  }
  benchmark.timeout_seconds_ = 10 + 20 * stopwatch.Seconds();
  return benchmark;
}

absl::StatusOr<std::unique_ptr<cuda::AttentionEngine>>
AttentionBenchmark::CreateChecked(const cuda::AttentionCandidate& candidate) {
  ASSIGN_OR_RETURN(auto engine, candidate.create(device_, needs_));
  for (const Shape& shape : shapes_)
    RETURN_IF_ERROR(shape.trial->Check(*engine));
  engine->EndTrial();
  return engine;
}

absl::Status AttentionBenchmark::SelfTest(
    const cuda::AttentionCandidate& candidate, int64_t head_size) {
  if (!candidate.takes_every_op) return absl::OkStatus();
  ASSIGN_OR_RETURN(auto on_few_blocks,
                   cuda::OnFewBlocks(candidate).create(device_, needs_));
  auto former = device_.UseAttention(std::move(on_few_blocks));
  const absl::Status status =
      CheckScenarios(AttentionScenariosOf(job_, head_size), {&device_});
  device_.UseAttention(std::move(former));
  if (status.ok()) return absl::OkStatus();
  return DataLoss("it failed its self-test: {}", MessageOf(status));
}

absl::StatusOr<double> AttentionBenchmark::Seconds(
    cuda::AttentionEngine& engine) {
  double seconds = 0;
  for (const Shape& shape : shapes_) {
    if (shape.layers + shape.teacher_layers == 0) continue;
    ASSIGN_OR_RETURN(const cuda::AttentionTimes times,
                     shape.trial->Time(engine));
    seconds +=
        static_cast<double>(shape.layers) *
            (times.forward_seconds + times.backward_seconds) +
        static_cast<double>(shape.teacher_layers) * times.forward_seconds;
  }
  return seconds;
}

}  // namespace lockstep
