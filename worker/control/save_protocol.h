#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace lockstep {

// How far one rank is with its part in the current stage of a save.
struct SaveStatus {
  bool done = false;
  bool failed = false;
  bool failed_for_good = false;     // A later save would fare no better.
  std::array<char, 17> checksum{};  // Of its shard, ending in a NUL.
};

// Decides what becomes of a gang's saves, one at a time: every rank writes its
// shard, and then rank 0 publishes the checkpoint. Each rank keeps a copy and
// gives it the same calls, so all decide alike.
class SaveProtocol {
 public:
  enum class Action : uint8_t {
    kNone,
    kPublish,  // Every shard is written.
    kDrop,     // The save failed, and training goes on.
    kEndJob,   // It failed for good, was the last, or was the third in a row.
  };
  struct Decision {
    Action action = Action::kNone;
    int failed_rank = -1;  // The lowest.
  };

  // No save may be in flight.
  void Begin(int step, bool last);
  // `statuses` is by rank. A stage ends only once all ranks are done with it.
  Decision Advance(std::span<const SaveStatus> statuses);

  bool in_flight() const { return stage_ != Stage::kIdle; }
  // Of the latest save.
  int step() const { return step_; }
  // Those whose saves failed.
  const std::vector<int>& dropped_steps() const { return dropped_steps_; }

 private:
  enum class Stage : uint8_t { kIdle, kWriting, kPublishing };

  Stage stage_ = Stage::kIdle;
  int step_ = 0;
  bool last_ = false;
  int failures_in_a_row_ = 0;
  std::vector<int> dropped_steps_;
};

}  // namespace lockstep
