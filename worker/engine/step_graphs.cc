#include "worker/engine/step_graphs.h"

namespace lockstep {

absl::Status StepGraphs::Capture(BatchFeeder::Shape shape) {
  TimedStream& compute = streams_.compute();
  TimedStream& lane = streams_.lane().stream();
  warm_rows_.emplace(shape.sequences, shape.row_length);
  // A graph cannot wait for what was queued outside it.
  weights_.AwaitGathers();
  streams_.lane().AwaitAll();
  RETURN_IF_ERROR(streams_.Drain());
  CapturedStep& step = captured_[shape];
  step.graph = streams_.device().Capture(compute.native(), lane.native(), [&] {
    queue_step_(shape);
    compute.EndPhase();
  });
  step.compute_marks = compute.TakeMarks();
  step.lane_marks = lane.TakeMarks();
  return streams_.Drain();
}

absl::StatusOr<bool> StepGraphs::Replay(const Batch& batch,
                                        BatchFeeder::Shape shape) {
  // Each takes some of the runtime's memory. Only shared rows have more shapes.
  constexpr size_t kMostGraphs = BatchFeeder::kParts;
  const bool has_rollouts = batch.advantages != nullptr;
  if (!has_rollouts && batch.global_sequences != global_sequences_)
    return false;
  // A library may allocate for micro-batches of a new size, which it must not
  // do in a capture.
  if (warm_rows_.emplace(shape.sequences, shape.row_length).second)
    return false;
  if (!captured_.contains(shape)) {
    if (captured_.size() == kMostGraphs) return false;
    RETURN_IF_ERROR(Capture(shape));
  }
  const CapturedStep& step = captured_.at(shape);
  if (!step.graph) return false;
  streams_.compute().native().BeginPhase("step graph");
  step.graph->Launch();
  streams_.compute().Replay(step.compute_marks);
  streams_.lane().stream().Replay(step.lane_marks);
  weights_.NoteReplayedStep();
  return true;
}

}  // namespace lockstep
