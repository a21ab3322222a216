#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "worker/engine/activation_offloader.h"
#include "worker/engine/batch_feeder.h"
#include "worker/engine/dropout_keys.h"
#include "worker/engine/model_instance.h"
#include "worker/engine/objective/objective.h"
#include "worker/engine/rank_exchange.h"
#include "worker/engine/router_stats.h"
#include "worker/engine/step_graphs.h"
#include "worker/engine/step_times.h"
#include "worker/engine/teacher.h"
#include "worker/engine/update/adamw_rule.h"

namespace lockstep {

// The same on every rank, but for the times.
struct StepResult {
  double loss = 0;
  double grad_norm = 0;
  double loss_scale = 1;  // The one that the step used.
  bool skipped = false;   // The gradients were not finite, so nothing changed.
  bool stop = false;      // Some rank was asked to stop.
  StepTimes times;
  v1::StepMetrics metrics;  // Only the objective's own, and the routers'.
};

// One rank of a data-parallel job. Every rank must make the same calls in the
// same order. Each call returns when its work is done.
// Ownership: borrows the device and the communicator.
// Errors: after one the state is undefined; end the attempt.
class Trainer {
 public:
  // `job` must be resolved and fitted. `stop_requested` is called on a stream's
  // thread, as late in each step as can be, but not before Load. On a GPU all
  // ranks must be created together, since they warm up with a step. `groups`
  // are needed if the job has several shard groups.
  static absl::StatusOr<std::unique_ptr<Trainer>> Create(
      const v1::ResolvedJob& job, Device& device, Communicator& communicator,
      std::function<bool()> stop_requested, ShardGroups groups = {});

  // As ModelInstance's. An FP8 job with no `fp8_magnitudes` finds them from its
  // next batch. Any teacher must have been loaded.
  absl::Status Load(const ParameterSource& start, const UpdateState& state,
                    const SavedState& saved = {},
                    std::span<const float> fp8_magnitudes = {});

  absl::StatusOr<StepResult> Step(const Batch& batch, double learning_rate);
  // Runs a part of a step that is too large for one batch. Step takes the last
  // part. Each must have the whole step's `trained_tokens` and
  // `step_documents`.
  absl::Status Accumulate(const Batch& part);

  absl::StatusOr<StepTotals> Evaluate(const Batch& batch);
  // After Evaluate: the objective's score of each of this rank's records.
  absl::StatusOr<std::vector<float>> RecordScores(const Batch& batch);

  // They queue all that a step, or scoring, does with micro-batches of this
  // shape, on whatever batch the device holds. A dry run learns the ops from
  // them.
  void WarmUpStep(BatchFeeder::Shape shape);
  void WarmUpScoring(BatchFeeder::Shape shape) {
    QueueScoring(shape, /*passes=*/1);
  }

  // The most that a batch may hold. It has whole sequences, and is the same for
  // all ranks that share them.
  int64_t batch_tokens() const {
    return work_.batch_size * work_.whole_length();
  }
  const Workload& work() const { return work_; }
  const Objective& objective() const { return *objective_; }
  const UpdateState& update_state() const { return host().state; }
  ModelInstance& model() { return *model_; }
  const ModelInstance& model() const { return *model_; }
  Teacher* teacher() { return teacher_.get(); }  // Null without one.
  RankStreams& streams() { return streams_; }
  RankExchange exchange() {
    return {streams_, model_->arena()[model_->arena().plan().exchange]};
  }

 private:
  // What crosses to or from the device in a step.
  struct Mailbox {
    StepInputs inputs;
    double fp8_loss_scale = 0;
    double stop_vote = 0;
    StepTotals totals;
    UpdateState state;
  };

  Trainer(const v1::JobSpec& spec, Device& device, Communicator& communicator,
          std::function<bool()> stop_requested, ShardGroups groups);

  absl::Status Allocate(const v1::ResolvedJob& job);
  absl::Status WarmUp(const v1::JobSpec& spec);
  // A first pass and a last one hold every kind of work.
  int64_t FewPasses() const { return std::min<int64_t>(2, work_.passes()); }
  BatchFeeder::Shape Feed(const Batch& batch);
  absl::StatusOr<BatchFeeder::Shape> Upload(const Batch& batch,
                                            double learning_rate);

  // These are for a batch that is already on the device. `shared` overrides
  // whether the kernels leave room for collectives.
  void QueueStep(BatchFeeder::Shape shape, int64_t passes,
                 std::optional<bool> shared = std::nullopt);
  void QueuePasses(BatchFeeder::Shape shape, int64_t passes, bool ends_step,
                   std::optional<bool> shared = std::nullopt);
  void QueueForward(const MicroBatch& micro_batch);
  void QueueStepStart();
  void QueueUpdate();
  void QueueScoring(BatchFeeder::Shape shape, int64_t passes);
  void SumTotalsOverRanks();

  Mailbox& host() const { return *reinterpret_cast<Mailbox*>(staging_.get()); }
  StepTotals* totals() const { return totals_.As<StepTotals>(); }

  const Workload work_;
  const bool overlaps_;  // Whether collectives run beside computation.
  const std::function<bool()> stop_requested_;
  bool loaded_ = false;
  bool within_step_ = false;  // Some of its passes have been queued.
  std::vector<StreamSpan> spans_of_parts_;

  Memory staging_;
  std::unique_ptr<ModelInstance> model_;
  std::unique_ptr<Teacher> teacher_;
  std::unique_ptr<Objective> objective_;
  std::unique_ptr<BatchFeeder> feeder_;
  std::unique_ptr<RouterStats> router_stats_;
  std::unique_ptr<DropoutKeys> dropout_;
  std::unique_ptr<ActivationOffloader> offloader_;
  std::unique_ptr<AdamWRule> update_;
  Tensor totals_;
  StepInputs* inputs_ = nullptr;
  UpdateState* state_ = nullptr;
  RankStreams streams_;  // After all that its work uses.
  std::unique_ptr<StepGraphs> graphs_;
};

}  // namespace lockstep
