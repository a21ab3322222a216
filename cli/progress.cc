#include "cli/progress.h"

#include "base/stopwatch.h"
#include "base/units.h"
#include "cli/terminal.h"
#include "proto/message_io.h"

namespace lockstep::cli {
namespace {

// One line that is redrawn on a terminal, and a line now and then elsewhere.
class ProgressView {
 public:
  ProgressView(int total_steps, int64_t cursor)
      : total_steps_(total_steps), cursor_(cursor) {}

  void Show(const v1::JobEvent& event) {
    if (const int64_t missed =
            event.cursor() - std::exchange(cursor_, event.cursor()) - 1;
        missed > 0)
      PrintRemark(
          fmt::format("Passing over {} that the coordinator no longer keeps.",
                      Plural(missed, "event")));
    if (event.has_step()) return ShowStep(event.step());
    if (event.has_notice()) return PrintRemark(event.notice());
    const v1::Job& job = event.job();
    total_steps_ = job.total_steps();
    if (job.state() == v1::Job::QUEUED) PrintRemark("Queued. " + job.message());
    if (job.state() == v1::Job::PAUSED)
      PrintRemark(job.idle() ? job.message()
                             : "Paused until `lockstep resume`.");
  }

  void Summarize(const v1::Job& job) const {
    ShowLiveLine("");
    if (steps_ > 0 && job.state() != v1::Job::FAILED) {
      std::string summary = fmt::format(
          "Trained {} in {} at {} tokens/s. Loss {:.4f} -> {:.4f}",
          Plural(steps_, "step"), FormatSeconds(seconds_),
          FormatCount(tokens_ / seconds_), first_loss_, job.metrics().loss());
      if (job.has_validation_loss())
        summary += fmt::format(", validation {:.4f}", job.validation_loss());
      PrintRemark(summary + ".");
    }
    if (job.best_step() > 0 && job.state() != v1::Job::FAILED)
      PrintRemark(fmt::format("The best validation loss is {:.4f}, at step {}.",
                              job.best_validation_loss(), job.best_step()));
    if (job.state() != v1::Job::SUCCEEDED) return;
    PrintRemark(
        job.in_storage()
            ? fmt::format(
                  "Fetch the model with `lockstep download {} --to DIR`.",
                  job.id())
            : "The model is in " + job.model_dir());
  }

 private:
  void ShowStep(const v1::StepMetrics& step) {
    constexpr double kSecondsBetweenLines = 5;
    constexpr double kSmoothing = 0.95;
    if (steps_++ == 0) first_loss_ = step.loss();
    if (step.has_initial_validation_loss())
      PrintRemark(fmt::format("Before training, the validation loss is {:.4f}.",
                              step.initial_validation_loss()));
    seconds_ += step.step_seconds();
    tokens_ += step.tokens();
    recent_steps_ = recent_steps_ * kSmoothing + 1;
    recent_seconds_ = recent_seconds_ * kSmoothing + step.step_seconds();
    recent_tokens_ = recent_tokens_ * kSmoothing + step.tokens();
    std::string line =
        fmt::format("step {}/{}  loss {:.4f}  {} tokens/s  {} left",
                    step.step(), total_steps_, step.loss(),
                    FormatCount(recent_tokens_ / recent_seconds_),
                    FormatSeconds((total_steps_ - step.step()) *
                                  recent_seconds_ / recent_steps_));
    if (step.skipped()) line += "  (overflow: skipped)";
    if (step.has_validation_loss())
      line += fmt::format("  validation {:.4f}", step.validation_loss());
    if (step.has_validation_reward_accuracy())
      line += fmt::format(", accuracy {:.1f}%",
                          100 * step.validation_reward_accuracy());
    const bool due = steps_ == 1 || step.step() == total_steps_ ||
                     seconds_ - printed_at_ >= kSecondsBetweenLines;
    if (step.has_validation_loss() || (due && !HasLiveLine())) {
      printed_at_ = seconds_;
      PrintRemark(line);
    } else if (steps_ == 1 || since_drawn_.Seconds() > 0.1) {
      since_drawn_.Lap();
      ShowLiveLine(line);
    }
  }

  int total_steps_;
  int64_t cursor_;
  int steps_ = 0;
  double first_loss_ = 0;
  double seconds_ = 0;
  double tokens_ = 0;
  // Sums in which older steps count for less.
  double recent_steps_ = 0;
  double recent_seconds_ = 0;
  double recent_tokens_ = 0;
  double printed_at_ =
      0;  // In the job's own seconds, so that a replay is as sparse.
  Stopwatch since_drawn_;
};

}  // namespace

absl::StatusOr<v1::Job> FollowJob(const Client& client, const std::string& id,
                                  int64_t after_cursor, bool json) {
  ASSIGN_OR_RETURN(const v1::Job before, client.GetJob(id));
  ProgressView view(before.total_steps(), after_cursor);
  ASSIGN_OR_RETURN(
      v1::Job ended,
      client.WatchJob(id, after_cursor, [&](const v1::JobEvent& event) {
        if (json) PrintResult(ToJson(event, JsonLayout::kOneLine));
        view.Show(event);
      }));
  view.Summarize(ended);
  return ended;
}

absl::Status StatusOfEnded(const v1::Job& job) {
  if (job.state() == v1::Job::SUCCEEDED) return absl::OkStatus();
  return job.state() == v1::Job::CANCELLED ? absl::CancelledError(job.message())
                                           : absl::AbortedError(job.message());
}

}  // namespace lockstep::cli
