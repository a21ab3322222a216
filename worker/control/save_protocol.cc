#include "worker/control/save_protocol.h"

#include <algorithm>

namespace lockstep {

void SaveProtocol::Begin(int step, bool last) {
  stage_ = Stage::kWriting;
  step_ = step;
  last_ = last;
}

SaveProtocol::Decision SaveProtocol::Advance(
    std::span<const SaveStatus> statuses) {
  constexpr int kMostFailuresInARow = 3;
  if (!in_flight() || !std::ranges::all_of(statuses, &SaveStatus::done))
    return {};
  if (const auto failed = std::ranges::find_if(statuses, &SaveStatus::failed);
      failed != statuses.end()) {
    stage_ = Stage::kIdle;
    dropped_steps_.push_back(step_);
    const bool fatal =
        ++failures_in_a_row_ == kMostFailuresInARow || last_ ||
        std::ranges::any_of(statuses, &SaveStatus::failed_for_good);
    return {fatal ? Action::kEndJob : Action::kDrop,
            static_cast<int>(failed - statuses.begin())};
  }
  if (stage_ == Stage::kWriting) {
    stage_ = Stage::kPublishing;
    return {Action::kPublish};
  }
  stage_ = Stage::kIdle;
  failures_in_a_row_ = 0;
  return {};
}

}  // namespace lockstep
