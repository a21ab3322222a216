// What a policy job accepts for a step.
#pragma once

#include <string>

#include "base/checksum.h"
#include "lockstep/v1/rollout.pb.h"

namespace lockstep {

using Rollouts = google::protobuf::RepeatedPtrField<v1::Rollout>;
using Figures = google::protobuf::Map<std::string, double>;

// Of one step's rollouts, serialized.
inline constexpr int64_t kMaxRolloutBytes = int64_t{1} << 30;

struct RolloutLimits {
  int32_t vocab_size = 0;
  int64_t sequence_length = 0;
};

inline int64_t TokensOf(const v1::Rollout& rollout) {
  return int64_t{rollout.prompt_ids_size()} + rollout.completion_ids_size();
}

inline float AdvantageAt(const v1::Rollout& rollout, int completion_token) {
  return rollout.advantage(rollout.advantage_size() == 1 ? 0
                                                         : completion_token);
}

// Checks a step's rollouts as they come, and takes their checksum.
// Errors: INVALID_ARGUMENT, naming the rollout by its place, from 1.
class RolloutChecker {
 public:
  explicit RolloutChecker(RolloutLimits limits) : limits_(limits) {}

  absl::Status Add(const Rollouts& rollouts);
  // Errors: INVALID_ARGUMENT if there was none.
  absl::StatusOr<std::string> Finish() const;

 private:
  RolloutLimits limits_;
  int64_t count_ = 0;
  int64_t tokens_ = 0;
  Checksum checksum_;
};

absl::Status CheckFigures(const Figures& figures);

}  // namespace lockstep
