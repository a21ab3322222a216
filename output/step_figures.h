// The metrics of a step that only some objectives or models have. The metrics
// file, TensorBoard, Prometheus and the page all read this one list.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "lockstep/v1/job.pb.h"

namespace lockstep {

struct StepFigure {
  const char* name;  // Of its field in StepMetrics.
  const char* help;
  double value = 0;
};

inline constexpr auto kStepFigures = std::to_array<StepFigure>({
    {"reward_margin", "The chosen answers' reward less the rejected ones'."},
    {"reward_accuracy", "The share of pairs that the chosen answer wins."},
    {"chosen_logprob", "The mean log-probability of a chosen answer."},
    {"rejected_logprob", "The mean log-probability of a rejected answer."},
    {"cross_entropy", "Of the trained tokens, where the loss is another."},
    {"teacher_divergence", "The mean divergence from the teacher."},
    {"clipped_fraction", "The share of tokens whose ratio was clipped."},
    {"sampler_kl", "The distance from the sampler's probabilities."},
    {"router_balance_loss", "The load-balancing loss, before its weight."},
    {"expert_load_max", "The busiest expert's tokens over the mean."},
    {"effective_experts_min", "The fewest experts that a layer spreads over."},
});

inline constexpr const char* kValidationPrefix = "validation_";

// Those that the step has, or with that prefix those of its validation.
inline std::vector<StepFigure> FiguresOf(const v1::StepMetrics& step,
                                         const std::string& prefix = "") {
  std::vector<StepFigure> found;
  for (const StepFigure& figure : kStepFigures) {
    const auto* field =
        v1::StepMetrics::descriptor()->FindFieldByName(prefix + figure.name);
    if (field != nullptr &&
        v1::StepMetrics::GetReflection()->HasField(step, field))
      found.push_back(
          {figure.name, figure.help,
           v1::StepMetrics::GetReflection()->GetDouble(step, field)});
  }
  return found;
}

}  // namespace lockstep
