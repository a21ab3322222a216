#include "worker/engine/model_instance.h"

#include <map>

#include "worker/engine/stores/upload.h"
#include "worker/engine/transformer.h"

namespace lockstep {

absl::StatusOr<std::unique_ptr<ModelInstance>> ModelInstance::Create(
    std::shared_ptr<const ModelDescription> description, const Workload& work,
    MemoryPlan plan, bool overlap, RankStreams& streams) {
  Device& device = streams.device();
  ASSIGN_OR_RETURN(Arena arena, Arena::Allocate(device, std::move(plan)));
  ASSIGN_OR_RETURN(Memory fp8_staging,
                   device.AllocateStaging(Fp8Scalings::StagingBytes(arena)));
  std::unique_ptr<ModelInstance> model(
      new ModelInstance(std::move(description), work, std::move(arena),
                        std::move(fp8_staging), overlap, streams));
  RETURN_IF_ERROR(PrepareTransformer(model->context_));
  RETURN_IF_ERROR(model->fp8_.Restore({}));
  RETURN_IF_ERROR(streams.Drain());
  return model;
}

ModelInstance::ModelInstance(
    std::shared_ptr<const ModelDescription> description, const Workload& work,
    Arena arena, Memory fp8_staging, bool overlap, RankStreams& streams)
    : streams_(streams),
      description_(std::move(description)),
      arena_(std::move(arena)),
      shards_(ShardBuckets(arena_, work, streams.lane().rank())),
      weights_(arena_, shards_, work, overlap, streams.lane()),
      gradients_(arena_, shards_, overlap, streams.compute(), streams.lane()),
      fp8_(arena_, streams.compute(), streams.lane(), std::move(fp8_staging)),
      peers_(streams.lane(), work.context_parallel),
      context_(*description_, work, arena_, weights_, &gradients_,
               streams.compute()) {
  context_.UsePeers(&peers_);
}

absl::Status ModelInstance::Load(const ParameterSource& start,
                                 const SavedState& saved) {
  Stream& stream = streams_.compute();
  RETURN_IF_ERROR(UploadFrozen(start, arena_, context_.work(),
                               streams_.lane().rank(), stream));
  std::map<std::string, std::vector<UploadTarget>> targets;
  for (const BucketShard& shard : shards_) {
    for (const auto& [name, tensor] : shard.state)
      targets[name].push_back({shard.owned, tensor});
  }
  for (const auto& [name, parts] : targets) {
    // The rest of a new job's state is zero.
    if (!saved && name != kMasterWeights) continue;
    RETURN_IF_ERROR(
        UploadTrained(saved ? saved(name) : start, layout(), parts, stream));
  }
  for (const BucketShard& shard : shards_) {
    if (shard.owned_weights.data != shard.master().data)
      stream.Run(Convert{shard.master(), shard.owned_weights});
  }
  weights_.GatherAll();
  return absl::OkStatus();
}

std::vector<Tensor> ModelInstance::ReplicatedWeights() {
  weights_.GatherIfStale();
  std::vector<Tensor> tensors;
  for (const BucketShard& shard : shards_) {
    if (shard.weights.present()) tensors.push_back(shard.weights);
  }
  return tensors;
}

absl::Status ModelInstance::Download(const Tensor& from, void* to) {
  weights_.AwaitGathers();
  return streams_.Download(from, to);
}

}  // namespace lockstep
