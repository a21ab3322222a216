#include "worker/cuda/attention_choice.h"

#include <set>

#include "absl/strings/str_join.h"
#include "config/spec_fields.h"
#include "kernels/cuda/attention/kernels.h"
#include "model/layer_spec.h"
#include "plan/workload.h"
#include "proto/job_models.h"
#include "worker/cuda/attention_benchmark.h"
#include "worker/cuda/kernel_trial.h"
#include "worker/self_test.h"

namespace lockstep {
namespace {

// Empty for `auto`.
std::string ForcedEngine(const v1::ResolvedJob& job) {
  const v1::TuningSpec::Attention asked = job.spec().tuning().attention();
  return asked > v1::TuningSpec::ATTENTION_AUTO ? SpellEnum(asked) : "";
}

absl::Status RefuseEngine(const std::string& forced, const std::string& why) {
  return FailedPrecondition(
      "tuning.attention is {}, but {}. Use auto or builtin.", forced, why);
}

std::string WhyNoTensorCores(const v1::ResolvedJob& job) {
  if (WorkloadOf(job.spec()).compute == DType::kF32)
    return "training.precision is fp32, and they need bf16 or fp16";
  for (const AttentionSpec& layer :
       Architecture::Of(job.shape()).All<AttentionSpec>()) {
    if (layer.head_size % 8 != 0)
      return fmt::format("the model's heads of {} are no multiple of 8",
                         layer.head_size);
  }
  return "";
}

// With what follows each one's keys and messages, which is nothing if it is the
// job's only kind. Output folders store that.
std::map<cuda::AttentionKind, std::string> KindsOfAttention(
    const v1::ResolvedJob& job) {
  std::map<cuda::AttentionKind, std::string> kinds;
  for (const v1::ModelShape* shape : ShapesOf(job)) {
    for (const AttentionSpec& layer :
         Architecture::Of(*shape).All<AttentionSpec>()) {
      kinds[{layer.head_size, layer.window > 0}] =
          fmt::format(" for heads of {}{}", layer.head_size,
                      layer.window > 0 ? " with a window" : "");
    }
  }
  if (kinds.size() == 1) kinds.begin()->second.clear();
  return kinds;
}

struct TimedEngine {
  std::string name;
  std::unique_ptr<cuda::AttentionEngine> engine =
      cuda::CreateBuiltinAttention();
  double seconds = 0;
};

class AttentionChooser {
 public:
  AttentionChooser(const v1::ResolvedJob& job, cuda::CudaDevice& device,
                   const std::vector<cuda::AttentionCandidate>& candidates,
                   Preparation& preparation)
      : job_(job),
        device_(device),
        candidates_(candidates),
        preparation_(preparation),
        choices_(preparation.choices),
        forced_(ForcedEngine(job)) {}

  absl::Status ChooseForEachKind() {
    if (const std::string why = WhyNoTensorCores(job_); !why.empty()) {
      if (!forced_.empty() && forced_ != cuda::kBuiltinAttention)
        return RefuseEngine(forced_, why);
      Notify(fmt::format(
          "Attention runs without Tensor Cores, and so many times slower: {}.",
          why));
      LogInfo("Attention runs on the {} engine.", cuda::kBuiltinAttention);
      choices_[kAttentionKey] = cuda::kBuiltinAttention;
      device_.UseAttention(cuda::CreatePlainWideAttention());
      return absl::OkStatus();
    }
    const auto kinds = KindsOfAttention(job_);
    // An older output folder has one engine for all kinds.
    if (const auto for_all = choices_.extract(kAttentionKey)) {
      for (const auto& [kind, suffix] : kinds)
        choices_.try_emplace(kAttentionKey + suffix, for_all.mapped());
    }
    for (const auto& [kind, suffix] : kinds) {
      kind_ = kind;
      suffix_ = suffix;
      RETURN_IF_ERROR(kind.head_size > cuda::kMostFlashHeadSize
                          ? ChooseForWideHeads()
                          : Choose());
    }
    if (!engines_.empty())
      device_.UseAttention(cuda::CombineEngines(std::move(engines_)));
    return absl::OkStatus();
  }

 private:
  // Output folders store these.
  std::string ChoiceKey() const { return kAttentionKey + suffix_; }
  std::string TimeKey(const std::string& engine) const {
    return "milliseconds " + engine + suffix_;
  }
  std::string UnusableKey(const std::string& engine) const {
    return KernelTrial::UnusableKey(engine + suffix_);
  }

  // The plain kernels are too slow to compare with at the job's own shapes.
  absl::Status ChooseForWideHeads() {
    KernelTrial trial(device_, preparation_,
                      {.name = cuda::kBuiltinAttention + suffix_,
                       .title = "Attention on Tensor Cores" + suffix_,
                       .choice_key = ChoiceKey()});
    const bool tries = !trial.WasLeftOut();
    if (tries) {
      if (preparation_.decides && !choices_.contains(ChoiceKey()))
        RETURN_IF_ERROR(trial.LeaveOutUntilProven());
      auto former = device_.UseAttention(cuda::CreateBuiltinAttention());
      trial
          .Run(KernelTrial::kSelfTestSeconds,
               [&] {
                 return CheckScenarios(
                     AttentionScenariosOf(job_, kind_.head_size), {&device_});
               })
          .IgnoreError();
      device_.UseAttention(std::move(former));
      RETURN_IF_ERROR(device_.health().status());
    }
    if (!trial.WasLeftOut()) return Use({cuda::kBuiltinAttention});
    if (tries || preparation_.decides)
      preparation_.notify(fmt::format(
          "Attention for heads of {} runs without Tensor Cores, and so many "
          "times slower, since "
          "its kernels failed their self-test: {}.",
          kind_.head_size, choices_[UnusableKey(cuda::kBuiltinAttention)]));
    return Use({cuda::kPlainAttention, cuda::CreatePlainWideAttention()});
  }

  absl::Status Choose() {
    const std::string settled =
        forced_.empty() ? choices_[ChoiceKey()] : forced_;
    if (settled == cuda::kBuiltinAttention) return UseBuiltin();
    absl::StatusOr<AttentionBenchmark> created = AttentionBenchmark::Create(
        job_, kind_, device_, preparation_.packed_positions);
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
          "The job chose the {} attention engine{}, but {}. Another takes its "
          "place, so results will differ in their rounding.",
          settled, suffix_, MessageOf(tried.status())));
    }
    return preparation_.decides ? UseFastest(benchmark)
                                : Use({cuda::kBuiltinAttention});
  }

  absl::Status Refusal(const std::string& why) const {
    return RefuseEngine(forced_, why);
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
    preparation_.notify(fmt::format(
        "Attention{} runs on the built-in engine, since {}.", suffix_, why));
    return Use({cuda::kBuiltinAttention});
  }

  absl::Status UseFastest(AttentionBenchmark& benchmark) {
    TimedEngine best{cuda::kBuiltinAttention};
    ASSIGN_OR_RETURN(best.seconds, benchmark.Seconds(*best.engine));
    NoteTime(best);
    choices_.erase(ChoiceKey());
    for (const cuda::AttentionCandidate& candidate : candidates_) {
      KernelTrial trial = TrialOf(candidate);
      if (choices_.contains(UnusableKey(candidate.builds_on)))
        choices_[UnusableKey(candidate.name)] =
            "it builds on " + candidate.builds_on;
      if (trial.WasLeftOut()) continue;
      RETURN_IF_ERROR(trial.LeaveOutUntilProven());
      absl::StatusOr<TimedEngine> tried =
          Try(benchmark, candidate, /*timed=*/true);
      RETURN_IF_ERROR(device_.health().status());
      if (absl::IsDataLoss(tried.status()))
        Notify(fmt::format("The {} attention engine{} is left out: {}.",
                           candidate.name, suffix_, MessageOf(tried.status())));
      if (!tried.ok()) continue;
      NoteTime(*tried);
      if (tried->seconds < best.seconds) best = *std::move(tried);
    }
    return best.name == cuda::kBuiltinAttention ? UseBuiltin()
                                                : Use(std::move(best));
  }

  void NoteTime(const TimedEngine& tried) {
    LogInfo("A micro-batch's attention{} takes {:.3f} ms on the {} engine.",
            suffix_, 1e3 * tried.seconds, tried.name);
    choices_[TimeKey(tried.name)] = fmt::format("{:.3f}", 1e3 * tried.seconds);
  }

  KernelTrial TrialOf(const cuda::AttentionCandidate& candidate) {
    KernelTrial::Kernel kernel{.name = candidate.name + suffix_,
                               .title = fmt::format("The {} attention engine{}",
                                                    candidate.name, suffix_),
                               .choice_key = ChoiceKey()};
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
          const std::pair test{candidate.name, kind_.head_size};
          if (!passed_self_tests_.contains(test))
            RETURN_IF_ERROR(benchmark.SelfTest(candidate, kind_.head_size));
          passed_self_tests_.insert(test);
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
      if (const auto found = choices_.find(UnusableKey(candidate.name));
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
          fmt::format("Attention{} runs on the built-in engine, which is slow "
                      "for this GPU. {}",
                      suffix_, absl::StrJoin(reasons, " ")));
    }
    return Use({cuda::kBuiltinAttention});
  }

  absl::Status Use(TimedEngine chosen) {
    LogInfo("Attention{} runs on the {} engine.", suffix_, chosen.name);
    choices_[ChoiceKey()] = chosen.name;
    engines_[kind_] = std::move(chosen.engine);
    return absl::OkStatus();
  }

  const v1::ResolvedJob& job_;
  cuda::CudaDevice& device_;
  const std::vector<cuda::AttentionCandidate>& candidates_;
  Preparation& preparation_;
  KernelChoices& choices_;
  const std::string forced_;  // By tuning.attention.
  std::set<std::pair<std::string, int64_t>>
      passed_self_tests_;  // By engine and head size.
  cuda::EnginesByKind engines_;
  // Of the kind at hand.
  cuda::AttentionKind kind_;
  std::string suffix_;
};

}  // namespace

absl::Status ChooseAttention(
    const v1::ResolvedJob& job, cuda::CudaDevice& device,
    const std::vector<cuda::AttentionCandidate>& candidates,
    Preparation& preparation) {
  return AttentionChooser(job, device, candidates, preparation)
      .ChooseForEachKind();
}

}  // namespace lockstep
