#include "worker/engine/teacher.h"

#include "worker/engine/layers/rope_table.h"
#include "worker/engine/transformer.h"
#include "worker/engine/worker_plan.h"

namespace lockstep {

absl::StatusOr<std::unique_ptr<Teacher>> Teacher::Create(
    std::shared_ptr<const ModelDescription> description, const Workload& work,
    MemoryPlan plan, bool overlap, RankStreams& streams) {
  ASSIGN_OR_RETURN(
      std::unique_ptr<ModelInstance> model,
      ModelInstance::Create(std::move(description), TeachersWorkload(work),
                            std::move(plan), overlap, streams));
  const Tensor rope_rows = model->arena()[model->arena().plan().rope_rows];
  ASSIGN_OR_RETURN(Memory staging,
                   streams.device().AllocateStaging(rope_rows.bytes()));
  return std::unique_ptr<Teacher>(
      new Teacher(std::move(model), rope_rows, std::move(staging)));
}

absl::Status Teacher::Load(const ParameterSource& weights) {
  RETURN_IF_ERROR(model_->Load(weights));
  is_loaded_ = true;
  return absl::OkStatus();
}

void Teacher::Upload(const Batch& batch, const SequencePart& part) {
  if (!rope_rows_.present()) return;
  const Tensor live = rope_rows_.Cols({0, batch.sequences * part.length});
  auto* staged = reinterpret_cast<int32_t*>(staged_rope_rows_.get());
  FindRopeRows(model_->arena().plan(), batch, part, staged);
  context().stream().Copy(staged, live.data, live.bytes());
}

void Teacher::Forward(MicroBatch micro_batch) {
  const Range tokens =
      Range{0, micro_batch.tokens.cols}.Shifted(micro_batch.place.first_token);
  micro_batch.rope_rows =
      rope_rows_.present() ? rope_rows_.Cols(tokens) : Tensor();
  // So that no block counts as fetched already.
  model_->weights().BeginStep();
  ForwardTransformer(context(), micro_batch);
}

}  // namespace lockstep
