#include "worker/inference/loaded_model.h"

#include <algorithm>
#include <numeric>

#include "worker/engine/objective/next_token.h"
#include "worker/engine/stores/upload.h"
#include "worker/engine/transformer.h"

namespace lockstep {

absl::StatusOr<std::unique_ptr<LoadedModel>> LoadedModel::Load(
    const ParameterSource& weights, const v1::ModelShape& shape,
    const Workload& work, Device& device) {
  auto model =
      std::make_unique<const ModelDescription>(ModelDescription::Frozen(shape));
  ASSIGN_OR_RETURN(Arena arena,
                   Arena::Allocate(device, MemoryPlan(*model, work)));
  std::unique_ptr<LoadedModel> loaded(
      new LoadedModel(std::move(model), work, std::move(arena), device));
  RETURN_IF_ERROR(UploadFrozen(weights, loaded->arena_, work, /*rank=*/0,
                               *loaded->stream_));
  RETURN_IF_ERROR(PrepareTransformer(loaded->pass_));
  return loaded;
}

LoadedModel::LoadedModel(std::unique_ptr<const ModelDescription> model,
                         const Workload& work, Arena arena, Device& device)
    : model_(std::move(model)),
      arena_(std::move(arena)),
      weights_(arena_, work.compute),
      stream_(device.CreateStream(StreamRole::kCompute)),
      pass_(*model_, work, arena_, weights_, /*gradients=*/nullptr, *stream_) {}

absl::StatusOr<double> LoadedModel::Score(const Batch& batch) {
  const Tensor total = arena_[arena_.plan().totals];
  double loss_sum = 0;
  pass_.UseCache(nullptr);
  stream_->Run(Zero{total});
  Forward(batch, pass_.work().sequence_length);
  ScoreNextTokens(pass_, total.As<double>());
  stream_->Copy(total.data, &loss_sum, sizeof(loss_sum));
  RETURN_IF_ERROR(stream_->Synchronize());
  return loss_sum;
}

absl::StatusOr<std::vector<float>> LoadedModel::Predict(
    std::vector<int32_t> tokens) {
  // The last token always runs, since its logits are not kept.
  const auto first_new =
      std::mismatch(tokens.begin(), tokens.end() - 1, cached_tokens_.begin(),
                    cached_tokens_.end())
          .first;
  const auto known = static_cast<int32_t>(first_new - tokens.begin());
  cached_tokens_ = tokens;
  tokens.erase(tokens.begin(), first_new);
  cache_.KeepFirst(known);
  pass_.UseCache(&cache_);
  std::vector<int32_t> positions(tokens.size());
  std::iota(positions.begin(), positions.end(), known);
  // Nothing is scored, so any targets will do.
  Forward({.data = {tokens.data(), tokens.data(), positions.data()},
           .sequences = 1},
          std::ssize(tokens));
  const Tensor logits = LogitsOf(pass_, std::ssize(tokens) - 1)
                            .Cols({0, model_->shape.vocab_size()});
  std::vector<std::byte> stored(logits.bytes());
  stream_->Copy(logits.data, stored.data(), logits.bytes());
  RETURN_IF_ERROR(stream_->Synchronize());
  std::vector<float> values(logits.cols);
  ConvertElements(stored.data(), logits.dtype, values.data(), DType::kF32,
                  logits.cols);
  return values;
}

void LoadedModel::Forward(const Batch& batch, int64_t sequence_length) {
  const Tensor on_device =
      arena_[arena_.plan().batch].Cols({0, batch.sequences * sequence_length});
  UploadBatch(batch.data, on_device, *stream_);
  ForwardTransformer(pass_, MicroBatch::Over(on_device, sequence_length));
}

}  // namespace lockstep
