#include "worker/inference/loaded_model.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/logging.h"
#include "kernels/selftest/decode_scenarios.h"
#include "kernels/selftest/linear_attention_scenarios.h"
#include "worker/engine/layers/rope_table.h"
#include "worker/engine/objective/next_token.h"
#include "worker/engine/stores/upload.h"
#include "worker/engine/transformer.h"
#include "worker/engine/worker_plan.h"

namespace lockstep {

absl::StatusOr<std::unique_ptr<LoadedModel>> LoadedModel::Load(
    const ParameterSource& weights, ModelDescription frozen, Workload work,
    Device& device) {
  // Matmuls gain nothing from more.
  constexpr int64_t kTileTokens = 16384;
  if (work.micro_batch_size * work.sequence_length > kTileTokens)
    work.tile_tokens = kTileTokens;
  auto model = std::make_unique<const ModelDescription>(std::move(frozen));
  ASSIGN_OR_RETURN(Arena arena,
                   Arena::Allocate(device, PlanMemory(*model, work)));
  std::unique_ptr<LoadedModel> loaded(
      new LoadedModel(std::move(model), work, std::move(arena), device));
  RETURN_IF_ERROR(UploadFrozen(weights, loaded->arena_, work, /*rank=*/0,
                               *loaded->stream_));
  RETURN_IF_ERROR(PrepareTransformer(loaded->context_));
  return loaded;
}

LoadedModel::LoadedModel(std::unique_ptr<const ModelDescription> model,
                         const Workload& work, Arena arena, Device& device)
    : device_(device),
      model_(std::move(model)),
      arena_(std::move(arena)),
      weights_(arena_, work.compute),
      stream_(device.CreateStream(StreamRole::kCompute)),
      context_(*model_, work, arena_, weights_, /*gradients=*/nullptr,
               *stream_) {}

absl::StatusOr<double> LoadedModel::Score(const Batch& batch) {
  const Tensor total = arena_[arena_.plan().totals];
  double loss_sum = 0;
  context_.UseCache(nullptr);
  stream_->Run(Zero{total});
  Forward(batch, context_.work().sequence_length);
  NextTokenObjective().Score(context_, total.As<StepTotals>());
  stream_->Copy(total.data, &loss_sum, sizeof(loss_sum));
  RETURN_IF_ERROR(stream_->Synchronize());
  return loss_sum;
}

absl::StatusOr<std::vector<float>> LoadedModel::TokenLosses(
    const Batch& batch) {
  RETURN_IF_ERROR(Score(batch).status());
  std::vector<float> losses(batch.sequences * context_.work().sequence_length);
  const Tensor on_device =
      arena_[arena_.plan().losses].Cols({0, std::ssize(losses)});
  stream_->Copy(on_device.data, losses.data(), on_device.bytes());
  RETURN_IF_ERROR(stream_->Synchronize());
  return losses;
}

absl::StatusOr<std::vector<float>> LoadedModel::Predict(
    std::vector<int32_t> tokens) {
  if (logits_staging_ == nullptr) RETURN_IF_ERROR(PrepareToPredict());
  // Past LongRoPE's original length, every key is turned by other factors.
  const int64_t border = arena_.plan().short_rope_positions;
  if ((std::ssize(tokens) > border) != (std::ssize(cached_tokens_) > border))
    cached_tokens_.clear();
  // The last token always runs, since its logits are not kept.
  auto [first_new, first_dropped] =
      std::mismatch(tokens.begin(), tokens.end() - 1, cached_tokens_.begin(),
                    cached_tokens_.end());
  if (first_dropped != cached_tokens_.end() && !cache_->CanKeepSome())
    first_new = tokens.begin();
  const auto known = static_cast<int32_t>(first_new - tokens.begin());
  const int64_t count = tokens.end() - first_new;
  // Nothing is scored, so any targets will do.
  const auto staged = SequenceArrays::Over(
      reinterpret_cast<int32_t*>(batch_staging_.get()), count);
  std::copy(first_new, tokens.end(), staged.tokens);
  std::iota(staged.positions, staged.positions + count, known);
  if (cache_ != nullptr) {
    cache_->KeepFirst(known);
    cached_tokens_ = std::move(tokens);
  }
  context_.UseCache(cache_.get());
  Forward({.data = staged, .sequences = 1}, count);
  const Tensor logits =
      LogitsOf(context_, count - 1).Cols({0, model_->shape.vocab_size()});
  stream_->Copy(logits.data, logits_staging_.get(), logits.bytes());
  RETURN_IF_ERROR(stream_->Synchronize());
  std::vector<float> values(logits.cols);
  ConvertElements(logits_staging_.get(), logits.dtype, values.data(),
                  DType::kF32, logits.cols);
  if (const float cap = model_->architecture.head.logit_cap; cap > 0) {
    // An overflow stays one, for the caller to report.
    for (float& value : values)
      value = std::isfinite(value) ? cap * std::tanh(value / cap) : value;
  }
  return values;
}

absl::Status LoadedModel::PrepareToPredict() {
  const Workload& work = context_.work();
  std::vector<Scenario> scenarios;
  // Enough keys for a GPU to cut them into parts, and then too few.
  for (const int64_t head_size : model_->architecture.HeadSizes())
    scenarios.insert(scenarios.end(),
                     {Decoding(work.compute, {2, 70, 4, 2, head_size, 66}),
                      Decoding(work.compute, {1, 9, 2, 1, head_size})});
  for (const GatedDeltaSpec& delta :
       model_->architecture.Distinct<GatedDeltaSpec>()) {
    scenarios.push_back(DeltaRuleInPieces(
        work.compute, {1, 6, 1, 2, delta.key_size, delta.value_size}, {5, 1}));
    scenarios.push_back(Convolution(
        work.compute,
        {9, delta.key_size, delta.convolution_taps, delta.key_size}));
  }
  const absl::Status decodes = CheckScenarios(scenarios, {&device_});
  if (decodes.ok()) {
    ASSIGN_OR_RETURN(
        cache_, DeviceKeyValueCache::Allocate(*model_, work.compute,
                                              work.sequence_length, device_));
  } else {
    RETURN_IF_ERROR(stream_->Synchronize());
    LogWarning(
        "Attention over cached keys failed its self-test on {}, so each token "
        "runs the whole context again, which is slow. {}.",
        device_.Description(), MessageOf(decodes));
  }
  ASSIGN_OR_RETURN(batch_staging_, device_.AllocateStaging(
                                       arena_[arena_.plan().batch].bytes()));
  ASSIGN_OR_RETURN(logits_staging_,
                   device_.AllocateStaging(model_->shape.vocab_size() *
                                           SizeOf(work.compute)));
  return absl::OkStatus();
}

void LoadedModel::Forward(const Batch& batch, int64_t sequence_length) {
  const Tensor on_device =
      arena_[arena_.plan().batch].Cols({0, batch.sequences * sequence_length});
  UploadBatch(batch.data, on_device, *stream_);
  MicroBatch micro_batch = MicroBatch::Over(on_device, sequence_length);
  if (arena_.plan().rope_rows.present()) {
    rope_rows_.resize(on_device.cols);
    FindRopeRows(arena_.plan(), {batch.data.positions, rope_rows_.size()},
                 rope_rows_.data());
    micro_batch.rope_rows =
        arena_[arena_.plan().rope_rows].Cols({0, on_device.cols});
    stream_->Copy(rope_rows_.data(), micro_batch.rope_rows.data,
                  micro_batch.rope_rows.bytes());
  }
  ForwardTransformer(context_, micro_batch);
}

}  // namespace lockstep
