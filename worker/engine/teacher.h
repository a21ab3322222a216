#pragma once

#include <memory>

#include "worker/engine/context/sequence_part.h"
#include "worker/engine/model_instance.h"

namespace lockstep {

// A frozen second model, which runs on the student's micro-batches and streams.
// All ranks must make the same calls.
// Ownership: borrows the streams, but must outlive their work.
class Teacher {
 public:
  // `work` is the student's, and `plan` WorkerPlan's for the teacher.
  static absl::StatusOr<std::unique_ptr<Teacher>> Create(
      std::shared_ptr<const ModelDescription> description, const Workload& work,
      MemoryPlan plan, bool overlap, RankStreams& streams);

  absl::Status Load(const ParameterSource& weights);
  bool is_loaded() const { return is_loaded_; }

  // What it needs of a batch beyond the student's copy. The last batch's work
  // must be done.
  void Upload(const Batch& batch, const SequencePart& part);
  // Queues its ForwardTransformer, the same whatever came before.
  void Forward(MicroBatch micro_batch);

  LayerContext& context() { return model_->context(); }

 private:
  Teacher(std::unique_ptr<ModelInstance> model, const Tensor& rope_rows,
          Memory staging)
      : model_(std::move(model)),
        rope_rows_(rope_rows),
        staged_rope_rows_(std::move(staging)) {}

  std::unique_ptr<ModelInstance> model_;
  const Tensor rope_rows_;  // Its own LongRoPE's, where the plan has them.
  Memory staged_rope_rows_;
  bool is_loaded_ = false;
};

}  // namespace lockstep
