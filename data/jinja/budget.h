#pragma once

#include <algorithm>
#include <cstdint>

#include "data/jinja/failure.h"
#include "data/jinja/value.h"

namespace lockstep::jinja {

// Bounds the time and memory of one rendering. Both limits grow with the input,
// so that a long conversation is not mistaken for a runaway template.
class Budget {
 public:
  explicit Budget(int64_t input_weight)
      : max_steps_(kBaseSteps + 4 * input_weight),
        max_bytes_(kBaseBytes + 8 * input_weight) {}

  // Some templates, as gpt-oss's does, look through all later messages from
  // each one.
  void AllowForPairsOf(uint64_t messages) {
    max_steps_ +=
        std::min(kStepsPerPair * messages * messages, kMostStepsForPairs);
  }

  void Spend(uint64_t steps) {
    if (steps > max_steps_ - steps_) {
      Fail("the template takes more than {} steps. Look for a runaway loop",
           max_steps_);
    }
    steps_ += steps;
  }

  // Pays for copying, comparing or searching bytes.
  void Scan(uint64_t bytes) { Spend(bytes / kBytesPerStep); }

  void CheckSize(uint64_t bytes) const {
    if (bytes > max_bytes_) {
      Fail("the template builds more than {} bytes. Look for a runaway loop",
           max_bytes_);
    }
  }

  // Pays for a value that was just built.
  Value Admit(Value value) {
    CheckSize(value.weight());
    if (value.depth() > kMaxDepth) {
      Fail("the template nests data more than {} levels deep", kMaxDepth);
    }
    Spend(value.items().size());
    Scan(value.text().size());
    return value;
  }

 private:
  static constexpr uint64_t kBaseSteps = 4'000'000;
  static constexpr uint64_t kBaseBytes = 16 << 20;
  static constexpr uint64_t kStepsPerPair = 8;
  static constexpr uint64_t kMostStepsForPairs = 1 << 28;
  static constexpr uint64_t kBytesPerStep = 16;
  static constexpr int kMaxDepth = 100;

  uint64_t max_steps_;
  uint64_t max_bytes_;
  uint64_t steps_ = 0;
};

}  // namespace lockstep::jinja
