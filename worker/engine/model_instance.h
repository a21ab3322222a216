#pragma once

#include <functional>
#include <memory>
#include <span>

#include "worker/engine/context/lane_peers.h"
#include "worker/engine/layer_context.h"
#include "worker/engine/parameter_source.h"
#include "worker/engine/rank_streams.h"
#include "worker/engine/stores/fp8_scalings.h"
#include "worker/engine/stores/gradient_store.h"
#include "worker/engine/stores/weight_store.h"

namespace lockstep {

// A checkpoint's values of one of BucketShard's named tensors.
using SavedState = std::function<ParameterSource(const std::string& name)>;

// A model on one rank: its description, weights, gradients and buffers. All
// ranks must make the same calls.
// Ownership: borrows the streams, but must outlive their work.
class ModelInstance {
 public:
  // `plan` is that of `description` and `work`. With `overlap`, collectives run
  // beside computation.
  static absl::StatusOr<std::unique_ptr<ModelInstance>> Create(
      std::shared_ptr<const ModelDescription> description, const Workload& work,
      MemoryPlan plan, bool overlap, RankStreams& streams);

  // `start` has the frozen parameters, and the trained ones unless there is
  // `saved` state. Gathers may still be queued when it returns.
  absl::Status Load(const ParameterSource& start, const SavedState& saved = {});

  // The trained weights that every rank holds whole, up to date.
  std::vector<Tensor> ReplicatedWeights();
  // Copies a dense part of those, or of what shards() own, to the host.
  absl::Status Download(const Tensor& from, void* to);

  const ModelDescription& description() const { return *description_; }
  const Arena& arena() const { return arena_; }
  const ParameterLayout& layout() const { return arena_.plan().trained; }
  const std::vector<BucketShard>& shards() const { return shards_; }
  WeightStore& weights() { return weights_; }
  GradientStore& gradients() { return gradients_; }
  Fp8Scalings& fp8() { return fp8_; }
  const Fp8Scalings& fp8() const { return fp8_; }
  LanePeers& peers() { return peers_; }
  LayerContext& context() { return context_; }

 private:
  ModelInstance(std::shared_ptr<const ModelDescription> description,
                const Workload& work, Arena arena, Memory fp8_staging,
                bool overlap, RankStreams& streams);

  RankStreams& streams_;
  std::shared_ptr<const ModelDescription> description_;
  Arena arena_;
  const std::vector<BucketShard> shards_;
  WeightStore weights_;
  GradientStore gradients_;
  Fp8Scalings fp8_;
  LanePeers peers_;
  LayerContext context_;
};

}  // namespace lockstep
