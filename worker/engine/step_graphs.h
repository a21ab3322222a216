#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>

#include "worker/engine/batch_feeder.h"
#include "worker/engine/stores/weight_store.h"

namespace lockstep {

// Captures the step for each shape of batch, and replays it. It goes by what is
// the same on every rank, since NCCL needs all to capture and replay together.
// Ownership: borrows its arguments, and must not outlive the streams.
class StepGraphs {
 public:
  using QueueStep = std::function<void(BatchFeeder::Shape)>;

  // Only global batches of so many sequences are replayed, and rollouts,
  // whose number is the caller's.
  StepGraphs(RankStreams& streams, WeightStore& weights,
             int64_t global_sequences, QueueStep queue_step)
      : streams_(streams),
        weights_(weights),
        global_sequences_(global_sequences),
        queue_step_(std::move(queue_step)) {}

  // For a shape whose micro-batches have already run op by op.
  absl::Status Capture(BatchFeeder::Shape shape);

  // Launches the step's graph, which it first captures if that is due. False if
  // the step must be queued op by op instead.
  absl::StatusOr<bool> Replay(const Batch& batch, BatchFeeder::Shape shape);

 private:
  // The graph is null on a device that has none.
  struct CapturedStep {
    std::vector<TimedStream::Mark> compute_marks;
    std::vector<TimedStream::Mark> lane_marks;
    std::unique_ptr<Graph> graph;
  };

  RankStreams& streams_;
  WeightStore& weights_;
  const int64_t global_sequences_;
  const QueueStep queue_step_;
  // Each Shape's sequences and row_length that have run without a graph.
  std::set<std::pair<int64_t, int64_t>> warm_rows_;
  std::map<BatchFeeder::Shape, CapturedStep> captured_;
};

}  // namespace lockstep
