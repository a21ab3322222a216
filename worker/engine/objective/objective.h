#pragma once

#include <array>
#include <memory>
#include <vector>

#include "lockstep/v1/job.pb.h"
#include "worker/engine/layer_context.h"

namespace lockstep {

// Sums over a step, which one small collective adds up over the ranks, so that
// none decides alone. The order of the fields sets that of the additions.
struct StepTotals {
  StepTotals& operator+=(const StepTotals& other);

  double loss_sum = 0;  // Of the terms that the loss is a mean over.
  double gradient_squares = 0;
  double stop_votes = 0;
  std::array<double, 4> objective = {};  // For its own metrics.
};
static_assert(sizeof(StepTotals) == kDoublesInStepTotals * sizeof(double));

// What StepTotals' sums are means over, for one batch or for several.
struct LossCounts {
  static LossCounts Of(const Batch& batch) {
    return {static_cast<double>(batch.loss_terms()),
            static_cast<double>(batch.chosen_tokens)};
  }

  double terms = 0;
  double chosen_tokens = 0;
};

// Where a batch's tokens will meet the classifier.
struct ClassifierLayout {
  std::vector<Range> micro_batches;  // Of the rank's tokens.
  bool skips_untrained = false;      // Otherwise each token has a row.
  // The targets that the batch's pairs lie among: those of whole sequences.
  const int32_t* whole_targets = nullptr;
};

// What a job minimizes, after ForwardTransformer. An objective owns its
// buffers, what it needs of a batch beyond the tokens, its totals and its
// metrics. Its methods only queue work, and the same work for batches of one
// shape.
class Objective {
 public:
  // The workload's, which adds its buffers to `plan`.
  static std::unique_ptr<Objective> Create(const Workload& work,
                                           MemoryPlan& plan);

  virtual ~Objective() = default;

  // Any count that the queued work depends on, such as the batch's pairs.
  virtual int64_t RecordsIn(const Batch& /*batch*/) const { return 1; }
  virtual int64_t StagingBytes() const { return 0; }
  // `staging` has StagingBytes, and is the objective's until the step ends.
  virtual void Upload(const Batch& /*batch*/,
                      const ClassifierLayout& /*layout*/,
                      const Arena& /*arena*/, std::byte* /*staging*/,
                      Stream& /*transfer*/) const {}

  // Adds the micro-batch's losses to `totals`, on the device.
  virtual void Score(LayerContext& context, StepTotals* totals) const = 0;
  // Scores, and takes the gradient of the step's MeanLoss times loss_scale as
  // far as BackwardTransformer needs it.
  virtual void Backward(LayerContext& context, StepTotals* totals,
                        const StepInputs* inputs,
                        const UpdateState* state) const = 0;

  // [records] FP32, as the last batch left them; absent if there are none.
  virtual Buffer record_scores() const { return {}; }

  virtual double MeanLoss(const StepTotals& totals,
                          const LossCounts& counts) const {
    return totals.loss_sum / counts.terms;
  }
  // Its metrics other than the loss.
  virtual void ReportStep(const StepTotals& /*totals*/,
                          const LossCounts& /*counts*/,
                          v1::StepMetrics& /*metrics*/) const {}
  virtual void ReportValidation(const StepTotals& /*totals*/,
                                const LossCounts& /*counts*/,
                                v1::StepMetrics& /*metrics*/) const {}
};

}  // namespace lockstep
