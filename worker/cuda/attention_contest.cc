#include "worker/cuda/attention_contest.h"

#include <set>

#include "base/stopwatch.h"
#include "plan/memory_plan.h"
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
  bytes -= MemoryPlan(ModelDescription(job), WorkloadOf(job.spec())).bytes();
  return std::max(kLeastBytes, bytes - kNcclAndGraphBytes);
}

}  // namespace

absl::StatusOr<AttentionContest> AttentionContest::Create(
    const v1::ResolvedJob& job, cuda::CudaDevice& device,
    std::vector<int32_t> packed_positions) {
  const Stopwatch stopwatch;
  const Workload work = WorkloadOf(job.spec());
  const v1::ModelShape& model = job.shape();
  AttentionContest contest(job, device);
  if (!packed_positions.empty())
    contest.needs_.packed_documents =
        std::max<int64_t>(1, std::ranges::count(packed_positions, 1));
  ASSIGN_OR_RETURN(contest.needs_.spare_bytes, SpareBytes(job, device));
  cuda::AttentionShape shape{.dtype = work.compute,
                             .positions = std::move(packed_positions),
                             .length = work.sequence_length,
                             .heads = model.heads(),
                             .key_heads = model.key_value_heads(),
                             .head_size = model.head_size()};
  for (auto i = std::ssize(shape.positions);
       i < work.micro_batch_size * shape.length; ++i)
    shape.positions.push_back(static_cast<int32_t>(i % shape.length));
  for (const int window :
       std::set(model.windows().begin(), model.windows().end())) {
    shape.window = window;
    ASSIGN_OR_RETURN(auto trial, cuda::AttentionTrial::Create(device, shape));
    contest.windows_.push_back(
        {std::ranges::count(model.windows(), window), std::move(trial)});
  }
  contest.patience_seconds_ = 10 + 20 * stopwatch.Seconds();
  return contest;
}

absl::StatusOr<std::unique_ptr<cuda::AttentionEngine>> AttentionContest::Admit(
    const cuda::AttentionRival& rival) {
  ASSIGN_OR_RETURN(auto engine, rival.create(device_, needs_));
  for (const Window& window : windows_)
    RETURN_IF_ERROR(window.trial->Check(*engine));
  if (!rival.takes_every_op) return engine;
  // That comparison would miss a fault at a single key.
  engine = device_.UseAttention(std::move(engine));
  const absl::Status status =
      CheckScenarios(AttentionScenariosOf(job_), {&device_});
  engine = device_.UseAttention(std::move(engine));
  if (status.ok()) return engine;
  return DataLoss("it failed its self-test: {}", MessageOf(status));
}

absl::StatusOr<double> AttentionContest::Seconds(
    cuda::AttentionEngine& engine) {
  double seconds = 0;
  for (const Window& window : windows_) {
    ASSIGN_OR_RETURN(const cuda::AttentionTimes times,
                     window.trial->Time(engine));
    seconds += static_cast<double>(window.layers) *
               (times.forward_seconds + times.backward_seconds);
  }
  return seconds;
}

}  // namespace lockstep
