#include "worker/cuda/attention_choice.h"

#include "absl/strings/str_join.h"
#include "config/spec_fields.h"
#include "model/layer_spec.h"
#include "plan/workload.h"
#include "worker/cuda/attention_benchmark.h"
#include "worker/cuda/kernel_trial.h"

namespace lockstep {
namespace {

// Output folders store it.
std::string TimeKey(const std::string& engine) {
  return "milliseconds " + engine;
}

class AttentionChooser {
 public:
  AttentionChooser(const v1::ResolvedJob& job, cuda::CudaDevice& device,
                   const std::vector<cuda::AttentionCandidate>& candidates,
                   Preparation& preparation)
      : job_(job),
        device_(device),
        candidates_(candidates),
        preparation_(preparation),
        choices_(preparation.choices) {
    const v1::TuningSpec::Attention asked = job.spec().tuning().attention();
    if (asked > v1::TuningSpec::ATTENTION_AUTO) forced_ = SpellEnum(asked);
  }

  absl::Status Choose() {
    if (const std::string why = WhyNoTensorCores(); !why.empty()) {
      if (!forced_.empty() && forced_ != cuda::kBuiltinAttention)
        return Refusal(why);
      Notify(fmt::format(
          "Attention runs without Tensor Cores, and so many times slower: {}.",
          why));
      return Use({cuda::kBuiltinAttention});
    }
    const std::string settled =
        forced_.empty() ? choices_[kAttentionKey] : forced_;
    if (settled == cuda::kBuiltinAttention) return UseBuiltin();
    absl::StatusOr<AttentionBenchmark> created = AttentionBenchmark::Create(
        job_, device_, preparation_.packed_positions);
    RETURN_IF_ERROR(device_.health().status());
    if (absl::IsResourceExhausted(created.status()))
      return DoWithoutTrial(MessageOf(created.status()));
    ASSIGN_OR_RETURN(AttentionBenchmark benchmark, std::move(created));
    const auto candidate = std::ranges::find(candidates_, settled,
                                             &cuda::AttentionCandidate::name);
    if (candidate != candidates_.end()) {
      absl::StatusOr<TimedEngine> tried =
          Try(benchmark, *candidate, /*timed=*/false);
      if (tried.ok()) return Use(*std::move(tried));
      RETURN_IF_ERROR(device_.health().status());
      if (!forced_.empty()) return Refusal(MessageOf(tried.status()));
      preparation_.notify(fmt::format(
          "The job chose the {} attention engine, but {}. Another takes its "
          "place, so results will differ in their rounding.",
          settled, MessageOf(tried.status())));
    }
    return preparation_.decides ? UseFastest(benchmark)
                                : Use({cuda::kBuiltinAttention});
  }

 private:
  struct TimedEngine {
    std::string name;
    std::unique_ptr<cuda::AttentionEngine> engine =
        cuda::CreateBuiltinAttention();
    double seconds = 0;
  };

  std::string WhyNoTensorCores() const {
    if (WorkloadOf(job_.spec()).compute == DType::kF32)
      return "training.precision is fp32, and they need bf16 or fp16";
    for (const AttentionSpec& layer :
         Architecture::Of(job_.shape()).All<AttentionSpec>()) {
      if (layer.head_size % 8 != 0)
        return fmt::format("the model's heads of {} are no multiple of 8",
                           layer.head_size);
    }
    return "";
  }

  absl::Status Refusal(const std::string& why) const {
    return FailedPrecondition(
        "tuning.attention is {}, but {}. Use auto or builtin.", forced_, why);
  }

  // Every rank would say the same.
  void Notify(const std::string& text) const {
    if (preparation_.decides) preparation_.notify(text);
  }

  // The job itself may still fit, and says so if it does not.
  absl::Status DoWithoutTrial(const std::string& error) {
    const std::string why =
        fmt::format("the GPU has no room for an engine's trial ({})", error);
    if (!forced_.empty()) return Refusal(why);
    preparation_.notify(
        fmt::format("Attention runs on the built-in engine, since {}.", why));
    return Use({cuda::kBuiltinAttention});
  }

  absl::Status UseFastest(AttentionBenchmark& benchmark) {
    TimedEngine best{cuda::kBuiltinAttention};
    ASSIGN_OR_RETURN(best.seconds, benchmark.Seconds(*best.engine));
    NoteTime(best);
    choices_.erase(kAttentionKey);
    for (const cuda::AttentionCandidate& candidate : candidates_) {
      KernelTrial trial = TrialOf(candidate);
      if (trial.WasLeftOut()) continue;
      RETURN_IF_ERROR(trial.LeaveOutUntilProven());
      absl::StatusOr<TimedEngine> tried =
          Try(benchmark, candidate, /*timed=*/true);
      RETURN_IF_ERROR(device_.health().status());
      if (absl::IsDataLoss(tried.status()))
        Notify(fmt::format("The {} attention engine is left out: {}.",
                           candidate.name, MessageOf(tried.status())));
      if (!tried.ok()) continue;
      NoteTime(*tried);
      if (tried->seconds < best.seconds) best = *std::move(tried);
    }
    return best.name == cuda::kBuiltinAttention ? UseBuiltin()
                                                : Use(std::move(best));
  }

  void NoteTime(const TimedEngine& tried) {
    LogInfo("A micro-batch's attention takes {:.3f} ms on the {} engine.",
            1e3 * tried.seconds, tried.name);
    choices_[TimeKey(tried.name)] = fmt::format("{:.3f}", 1e3 * tried.seconds);
  }

  KernelTrial TrialOf(const cuda::AttentionCandidate& candidate) {
    KernelTrial::Kernel kernel{
        .name = candidate.name,
        .title = fmt::format("The {} attention engine", candidate.name),
        .choice_key = kAttentionKey};
    if (!forced_.empty())
      kernel.refusal = std::bind_front(&AttentionChooser::Refusal, this);
    return {device_, preparation_, std::move(kernel)};
  }

  absl::StatusOr<TimedEngine> Try(AttentionBenchmark& benchmark,
                                  const cuda::AttentionCandidate& candidate,
                                  bool timed) {
    TimedEngine tried{candidate.name};
    RETURN_IF_ERROR(TrialOf(candidate).Run(
        benchmark.timeout_seconds(), [&]() -> absl::Status {
          ASSIGN_OR_RETURN(tried.engine, benchmark.CreateChecked(candidate));
          if (timed) {
            ASSIGN_OR_RETURN(tried.seconds, benchmark.Seconds(*tried.engine));
          }
          return absl::OkStatus();
        }));
    return tried;
  }

  absl::Status UseBuiltin() {
    // For the candidates that were not timed against it.
    std::vector<std::string> reasons;
    for (const cuda::AttentionCandidate& candidate : candidates_) {
      if (const auto found =
              choices_.find(KernelTrial::UnusableKey(candidate.name));
          found != choices_.end()) {
        reasons.push_back(
            fmt::format("Not {}: {}.", candidate.name, found->second));
      } else if (!choices_.contains(TimeKey(candidate.name))) {
        reasons.push_back(fmt::format(
            "Not {}: the job began without it, as kernel-choices.txt records.",
            candidate.name));
      }
    }
    // Elsewhere mma.sync is all that the Tensor Cores have.
    const bool has_faster_instructions =
        device_.architecture() == 90 || device_.architecture() / 10 == 10;
    if (has_faster_instructions && forced_.empty() &&
        reasons.size() == candidates_.size()) {
      Notify(
          "Attention runs on the built-in engine, which is slow for this "
          "GPU. " +
          absl::StrJoin(reasons, " "));
    }
    return Use({cuda::kBuiltinAttention});
  }

  absl::Status Use(TimedEngine chosen) {
    LogInfo("Attention runs on the {} engine.", chosen.name);
    choices_[kAttentionKey] = chosen.name;
    device_.UseAttention(std::move(chosen.engine));
    return absl::OkStatus();
  }

  const v1::ResolvedJob& job_;
  cuda::CudaDevice& device_;
  const std::vector<cuda::AttentionCandidate>& candidates_;
  Preparation& preparation_;
  KernelChoices& choices_;
  std::string forced_;  // By tuning.attention.
};

}  // namespace

absl::Status ChooseAttention(
    const v1::ResolvedJob& job, cuda::CudaDevice& device,
    const std::vector<cuda::AttentionCandidate>& candidates,
    Preparation& preparation) {
  return AttentionChooser(job, device, candidates, preparation).Choose();
}

}  // namespace lockstep
