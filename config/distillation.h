// The keys of a job that learns from a teacher.
#pragma once

#include <functional>
#include <string>

#include "config/resolve.h"

namespace lockstep {

inline constexpr const char* kTeacherKey = "training.distill.teacher";
inline constexpr const char* kTeacherPathKey = "training.distill.teacher.path";
inline constexpr const char* kTeacherHubKey = "training.distill.teacher.hub";

// All but the teacher.
v1::TrainingSpec::Distill DefaultDistill();

// Refuses training.distill without its objective, and the reverse.
absl::Status CheckDistillKeys(const v1::TrainingSpec& training);

// Reads the teacher's config.json, from the Hub if need be, once the job has
// its sequence length. A job with no teacher stays as it is.
absl::Status ResolveTeacher(const std::function<bool()>& cancelled,
                            Resolution& resolution);

// The loss and its teacher, as a sentence.
std::string DescribeDistillation(const v1::TrainingSpec::Distill& distill);

}  // namespace lockstep
