#include "worker/cuda/attention_choice.h"

#include <set>

#include "base/logging.h"
#include "config/memory_plan.h"
#include "data/job_data.h"
#include "kernels/cuda/attention_trial.h"

namespace lockstep {
namespace {

// Output folders store these.
constexpr const char* kBuiltinChoice = "attention=builtin";
constexpr const char* kCudnnChoice = "attention=cudnn";

struct Contender {
  std::unique_ptr<cuda::AttentionEngine> engine;
  cuda::AttentionTimes times;  // Over all layers.
};

absl::StatusOr<Contender> TryCudnn(const v1::ResolvedJob& job,
                                   cuda::CudaDevice& device,
                                   const AttentionFactory& create_cudnn) {
  if (!ReadsOnlyTokenShards(job)) {
    return FailedPrecondition(
        "it cannot keep packed documents apart, so it takes only token shards");
  }
  const Workload work = WorkloadOf(job.spec());
  if (work.compute == DType::kF32) return FailedPrecondition("it has no FP32");
  Contender cudnn;
  ASSIGN_OR_RETURN(cudnn.engine, create_cudnn(device));
  const v1::ModelShape& shape = job.shape();
  for (const int window :
       std::set(shape.windows().begin(), shape.windows().end())) {
    ASSIGN_OR_RETURN(const cuda::AttentionTimes times,
                     cuda::TryAttention(device, *cudnn.engine,
                                        {.dtype = work.compute,
                                         .sequences = work.micro_batch_size,
                                         .length = work.sequence_length,
                                         .heads = shape.heads(),
                                         .key_heads = shape.key_value_heads(),
                                         .head_size = shape.head_size(),
                                         .window = window}));
    const auto layers =
        static_cast<double>(std::ranges::count(shape.windows(), window));
    cudnn.times.builtin_seconds += layers * times.builtin_seconds;
    cudnn.times.rival_seconds += layers * times.rival_seconds;
  }
  return cudnn;
}

}  // namespace

absl::StatusOr<std::string> ChooseAttention(
    const v1::ResolvedJob& job, const std::string& kept_choice,
    cuda::CudaDevice& device, const AttentionFactory& create_cudnn) {
  const v1::TuningSpec::Attention asked = job.spec().tuning().attention();
  const bool forced = asked == v1::TuningSpec::ATTENTION_CUDNN;
  if (asked == v1::TuningSpec::ATTENTION_BUILTIN ||
      (!forced && kept_choice == kBuiltinChoice))
    return kBuiltinChoice;

  absl::StatusOr<Contender> cudnn = TryCudnn(job, device, create_cudnn);
  RETURN_IF_ERROR(device.health().status());
  const bool kept = kept_choice == kCudnnChoice;
  if (!cudnn.ok()) {
    const std::string reason = MessageOf(cudnn.status());
    if (forced) {
      return FailedPrecondition(
          "tuning.attention is cudnn, but {}. Use auto or builtin.", reason);
    }
    WriteLog(kept ? LogLevel::kWarning : LogLevel::kInfo,
             fmt::format(
                 "Attention is the built-in kernel, not cuDNN's: {}.{}", reason,
                 kept ? " The job chose cuDNN's before, so results will "
                        "differ in their rounding."
                      : ""));
    return kBuiltinChoice;
  }
  const auto [builtin_seconds, cudnn_seconds] = cudnn->times;
  const bool wins = forced || kept || cudnn_seconds < builtin_seconds;
  LogInfo(
      "Attention is {}. A micro-batch's takes {:.3f} ms built in, and "
      "{:.3f} ms in cuDNN.",
      wins ? "cuDNN's" : "the built-in kernel", builtin_seconds * 1e3,
      cudnn_seconds * 1e3);
  if (wins) device.UseAttention(std::move(cudnn->engine));
  return wins ? kCudnnChoice : kBuiltinChoice;
}

}  // namespace lockstep
