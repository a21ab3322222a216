#pragma once

#include <chrono>

namespace lockstep {

// Measures on the monotonic clock, from construction or the last Lap.
class Stopwatch {
 public:
  double Seconds() const { return Between(start_, Clock::now()); }

  double Lap() {
    const Clock::time_point previous = start_;
    start_ = Clock::now();
    return Between(previous, start_);
  }

 private:
  using Clock = std::chrono::steady_clock;

  static double Between(Clock::time_point from, Clock::time_point to) {
    return std::chrono::duration<double>(to - from).count();
  }

  Clock::time_point start_ = Clock::now();
};

}  // namespace lockstep
