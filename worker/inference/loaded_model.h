#pragma once

#include <memory>
#include <vector>

#include "data/batch.h"
#include "worker/engine/layer_context.h"
#include "worker/engine/parameter_source.h"
#include "worker/engine/stores/frozen_weights.h"
#include "worker/inference/device_key_value_cache.h"

namespace lockstep {

// A model on one device, for running and not for
// training. Ownership: borrows the device.
class LoadedModel {
 public:
  // Batches may hold `work.batch_size` sequences of up to
  // `work.sequence_length`.
  static absl::StatusOr<std::unique_ptr<LoadedModel>> Load(
      const ParameterSource& weights, ModelDescription frozen, Workload work,
      Device& device);

  // The sum of the targets' losses. The sequences are of the full length.
  absl::StatusOr<double> Score(const Batch& batch);

  // The same for each token.
  absl::StatusOr<std::vector<float>> TokenLosses(const Batch& batch);

  // The logits of the token that follows `tokens`. It runs only those
  // after the start that they share with the last call's, and waits once.
  absl::StatusOr<std::vector<float>> Predict(std::vector<int32_t> tokens);

 private:
  LoadedModel(std::unique_ptr<const ModelDescription> model,
              const Workload& work, Arena arena, Device& device);

  absl::Status PrepareToPredict();
  void Forward(const Batch& batch, int64_t sequence_length);

  Device& device_;
  std::unique_ptr<const ModelDescription> model_;
  Arena arena_;
  FrozenWeights weights_;
  // These three are for Predict. It can do without the cache.
  Memory batch_staging_;
  Memory logits_staging_;
  std::unique_ptr<DeviceKeyValueCache> cache_;
  std::unique_ptr<Stream> stream_;
  LayerContext context_;
  std::vector<int32_t> cached_tokens_;
  std::vector<int32_t> rope_rows_;  // Until the stream has copied them.
};

}  // namespace lockstep
