#include "server/coordinator/step_api.h"

#include <algorithm>

#include "base/allowed_paths.h"
#include "base/units.h"
#include "data/rollouts/rollout.h"
#include "output/policy_steps.h"
#include "proto/policy_job.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxHeldBytes = 4 * kMaxRolloutBytes;
// An answer wakes its caller at once. This is for all other news.
constexpr Seconds kStepPollInterval(0.2);

class StepCall {
 public:
  StepCall(Coordinator& coordinator, const Caller& caller,
           const StepApi::Call& call, std::atomic<int64_t>& held_bytes)
      : coordinator_(coordinator),
        caller_(caller),
        call_(call),
        all_held_bytes_(held_bytes) {}
  StepCall(const StepCall&) = delete;
  ~StepCall() { all_held_bytes_ -= held_bytes_; }

  absl::StatusOr<v1::StepMetrics> Run() {
    v1::StepJobRequest first;
    if (!call_.read(first))
      return InvalidArgument("The call has no message. Send the id and step.");
    id_ = first.id();
    RETURN_IF_ERROR(AwaitResolved());
    ASSIGN_OR_RETURN(std::string bytes, Receive(std::move(first)));
    RETURN_IF_ERROR(Refresh());
    const ScopedFileConfinement confinement{AllowedPaths(job_.allowed_paths)};
    RETURN_IF_ERROR(CheckTurn());
    ASSIGN_OR_RETURN(const internal::StepAnswer answer,
                     AwaitAnswer(std::move(bytes)));
    if (answer.checksum() == checksum_) return answer.metrics();
    ASSIGN_OR_RETURN(const int last, LastTakenStep());
    return Error(absl::StatusCode::kAlreadyExists,
                 "Step {} of {} was already taken, with other rollouts. The "
                 "next is step {}.",
                 step_, id_, std::max(last, step_) + 1);
  }

 private:
  struct JobFacts {
    v1::Job::State state = v1::Job::STATE_UNSPECIFIED;
    std::string message;
    bool has_ended = false;
    bool is_deferred = false;
    bool is_idle = false;
    std::string output_dir;
    std::vector<std::string> allowed_paths;
    int branch_step = 0;
    int total_steps = 0;
    RolloutLimits limits;
  };

  absl::Status Refresh() {
    if (call_.cancelled()) return absl::CancelledError("The caller has gone.");
    return coordinator_.Transact([&](Coordinator::Transaction& held) {
      ASSIGN_OR_RETURN(const JobRecord* record, held.cluster().FindJob(id_));
      const v1::Job& job = record->job();
      const v1::JobSpec& spec = record->stored.spec();
      RETURN_IF_ERROR(caller_.CheckOwns(id_, job.owner(), "step"));
      if (!TakesRollouts(spec)) {
        return FailedPrecondition(
            "{} reads its own data. Only a job with `objective: policy` takes "
            "steps.",
            id_);
      }
      const Policy& policy = held.cluster().policy();
      job_ = {.state = job.state(),
              .message = job.message(),
              .has_ended = job.has_end_time(),
              .is_deferred = record->is_deferred(),
              .is_idle = job.idle(),
              .output_dir = spec.output_dir(),
              .allowed_paths = policy.FoldersFor(record->stored),
              .branch_step = spec.branch_from().step(),
              .total_steps = spec.training().steps(),
              .limits = {record->resolved.shape().vocab_size(),
                         spec.data().sequence_length()}};
      return absl::OkStatus();
    });
  }

  // A job that waits for another has no vocabulary yet.
  absl::Status AwaitResolved() {
    for (;; std::this_thread::sleep_for(kStepPollInterval)) {
      RETURN_IF_ERROR(Refresh());
      if (!job_.is_deferred) return absl::OkStatus();
      if (job_.has_ended) return Ended();
    }
  }

  absl::Status Ended() const {
    if (job_.state == v1::Job::SUCCEEDED) {
      return FailedPrecondition(
          "{} has ended: it has taken its {}. Submit it again with more "
          "training.steps to go on.",
          id_, Plural(job_.total_steps, "step"));
    }
    return FailedPrecondition(
        "{} has ended without taking step {}: it {}. {}", id_, step_,
        job_.state == v1::Job::FAILED ? "failed" : "was cancelled",
        job_.message);
  }

  absl::StatusOr<int> LastTakenStep() const {
    ASSIGN_OR_RETURN(const std::vector<int> answered,
                     ListStepFiles(job_.output_dir, StepFile::kAnswer));
    return std::max({job_.branch_step, answered.empty() ? 0 : answered.back(),
                     coordinator_.rollouts().LastAnsweredStep(id_)});
  }

  absl::Status CheckTurn() const {
    const auto is_answered = [&](int step) {
      return PathExists(StepFilePath(job_.output_dir, StepFile::kAnswer, step));
    };
    if (is_answered(step_)) return absl::OkStatus();
    if (job_.has_ended) return Ended();
    // The usual case needs no listing, which grows with the job.
    int last = coordinator_.rollouts().LastAnsweredStep(id_);
    if (step_ != last + 1 || last == 0) {
      ASSIGN_OR_RETURN(last, LastTakenStep());
    }
    // The answer to the last step may be too new for this machine to see.
    if (step_ > job_.branch_step && (step_ == last + 1 || step_ == last))
      return absl::OkStatus();
    return FailedPrecondition(
        "Step {} is out of turn: the next of {} is step {}.", step_, id_,
        last + 1);
  }

  // Serialized messages merge when they are joined, so only one request is ever
  // held parsed.
  absl::StatusOr<std::string> Receive(v1::StepJobRequest request) {
    RolloutChecker checker(job_.limits);
    internal::StoredRollouts rest;
    std::string bytes;
    do {
      RETURN_IF_ERROR(checker.Add(request.rollouts()));
      for (const auto& [name, value] : request.figures())
        (*rest.mutable_figures())[name] = value;
      RETURN_IF_ERROR(CheckFigures(rest.figures()));
      internal::StoredRollouts piece;
      piece.mutable_rollouts()->Swap(request.mutable_rollouts());
      piece.DiscardUnknownFields();
      RETURN_IF_ERROR(Hold(static_cast<int64_t>(piece.ByteSizeLong())));
      piece.AppendToString(&bytes);
      step_ = request.step();
    } while (call_.read(request));
    // gRPC does not say whether the caller finished or was cut off.
    if (step_ < 1) {
      return InvalidArgument(
          "step is {} in the call's last message, but steps count from 1.",
          step_);
    }
    ASSIGN_OR_RETURN(checksum_, checker.Finish());
    rest.set_format_version(kStoredRolloutsVersion);
    rest.set_step(step_);
    rest.set_checksum(checksum_);
    rest.AppendToString(&bytes);
    return bytes;
  }

  absl::Status Hold(int64_t bytes) {
    held_bytes_ += bytes;
    const int64_t by_all = all_held_bytes_ += bytes;
    if (held_bytes_ > kMaxRolloutBytes) {
      return Error(absl::StatusCode::kResourceExhausted,
                   "A step may have {} of rollouts. Send the rest in the next.",
                   FormatBytes(kMaxRolloutBytes));
    }
    if (by_all <= kMaxHeldBytes) return absl::OkStatus();
    return Error(absl::StatusCode::kResourceExhausted,
                 "The coordinator already holds {} of rollouts for steps that "
                 "wait. Send this one again later.",
                 FormatBytes(kMaxHeldBytes));
  }

  absl::StatusOr<internal::StepAnswer> AwaitAnswer(std::string bytes) {
    RolloutRelay::Offer offer(coordinator_.rollouts(), id_, step_,
                              std::move(bytes));
    for (bool first = true;; first = false) {
      // After the job's state was read, since a job ends after its last answer.
      ASSIGN_OR_RETURN(auto answer, ReadStepAnswer(job_.output_dir, step_));
      if (answer) return *std::move(answer);
      if (job_.has_ended) return Ended();
      if (first || job_.is_idle) RETURN_IF_ERROR(Wake());
      answer = offer.Await(kStepPollInterval);
      if (answer) return *std::move(answer);
      RETURN_IF_ERROR(Refresh());
    }
  }

  absl::Status Wake() {
    return coordinator_.Transact([&](Coordinator::Transaction& held) {
      ASSIGN_OR_RETURN(const JobRecord* record, held.cluster().FindJob(id_));
      if (record->job().idle()) {
        held.RecordChange(caller_.name, "resume", id_);
        return held.Apply(event::JobRequest{event::Verb::kResume, id_});
      }
      // The other ranks would otherwise notice only at their next vote.
      for (int rank = 1; rank < std::ssize(record->hosts); ++rank) {
        held.Tell({record->hosts[rank]->name(),
                   RolloutRelay::DeliveryOf(record->IdOf(rank), {})});
      }
      return absl::OkStatus();
    });
  }

  Coordinator& coordinator_;
  const Caller& caller_;
  const StepApi::Call& call_;
  std::atomic<int64_t>& all_held_bytes_;
  int64_t held_bytes_ = 0;
  std::string id_;
  int step_ = 0;
  JobFacts job_;
  std::string checksum_;
};

}  // namespace

absl::StatusOr<v1::StepMetrics> StepApi::StepJob(const Caller& caller,
                                                 const Call& call) {
  return StepCall(coordinator_, caller, call, held_bytes_).Run();
}

}  // namespace lockstep
