#pragma once

#include "base/stopwatch.h"
#include "worker/control/trace_queue.h"
#include "worker/coordinator_link.h"
#include "worker/engine/trainer.h"

namespace lockstep {

// Records this rank's part of the traces that the gang agrees on.
// Ownership: borrows the trainer and the link.
// Threading: the step loop's thread, but for wants_to_start.
class StepTracer {
 public:
  // Times what the host does while it lives.
  class HostSpan {
   public:
    HostSpan(StepTracer& tracer, const char* name)
        : tracer_(tracer), name_(name) {}
    ~HostSpan();
    double Seconds() const { return stopwatch_.Seconds(); }

   private:
    StepTracer& tracer_;
    const char* name_;
    Stopwatch stopwatch_;
  };

  StepTracer(Trainer& trainer, CoordinatorLink& link)
      : trainer_(trainer), link_(link) {}

  // Whether this rank holds a request. Any thread may ask during a step.
  bool wants_to_start() const { return !tracing() && !queue_.empty(); }
  // Between steps, on all ranks, once any of them wants to.
  absl::Status Start();

  void BeginStep(int step);
  // After the step's validation and save.
  void EndStep();
  // Sends what there is, if the job ends first.
  void Finish();

 private:
  bool tracing() const { return steps_left_ > 0; }
  void Add(const char* track, std::string name, double start_seconds,
           double seconds, int64_t bytes);
  void AddDeviceSpans();

  Trainer& trainer_;
  CoordinatorLink& link_;
  TraceQueue queue_;
  int step_ = 0;
  int steps_left_ = 0;
  Stopwatch since_origin_;
  internal::RankTrace trace_;
};

}  // namespace lockstep
