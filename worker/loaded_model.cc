#include "worker/loaded_model.h"

#include <numeric>

#include "worker/checkpoint/hf_weights.h"

namespace lockstep {

absl::StatusOr<std::unique_ptr<LoadedModel>> LoadedModel::Load(
    const std::string& folder, const v1::ModelShape& shape,
    const Workload& work, Device& device) {
  ASSIGN_OR_RETURN(const HfWeights stored, OpenHfWeights(folder, shape));
  ASSIGN_OR_RETURN(Arena arena,
                   Arena::Allocate(device, PlanMemory(shape, work)));
  std::unique_ptr<LoadedModel> loaded(
      new LoadedModel(shape, work, std::move(arena), device));
  const Tensor flat = loaded->arena_["weights"];
  RETURN_IF_ERROR(UploadParameters(stored.source, loaded->layout_,
                                   {0, flat.cols}, flat, *loaded->stream_));
  ASSIGN_OR_RETURN(
      Transformer model,
      Transformer::Create(shape, loaded->layout_, work, loaded->arena_,
                          loaded->weights_, *loaded->stream_));
  loaded->model_.emplace(std::move(model));
  return loaded;
}

LoadedModel::LoadedModel(const v1::ModelShape& shape, const Workload& work,
                         Arena arena, Device& device)
    : vocab_size_(shape.vocab_size()),
      sequence_length_(work.sequence_length),
      layout_(shape),
      arena_(std::move(arena)),
      weights_(arena_["weights"]),
      stream_(device.CreateStream(StreamRole::kCompute)) {}

absl::StatusOr<double> LoadedModel::Score(const Batch& batch) {
  const Tensor total = arena_["totals"];
  double loss_sum = 0;
  stream_->Run(Zero{total});
  Forward(batch, sequence_length_);
  model_->Score(total.As<double>());
  stream_->Copy(total.data, &loss_sum, sizeof(loss_sum));
  RETURN_IF_ERROR(stream_->Synchronize());
  return loss_sum;
}

absl::StatusOr<std::vector<float>> LoadedModel::Predict(
    std::vector<int32_t> tokens) {
  std::vector<int32_t> positions(tokens.size());
  std::iota(positions.begin(), positions.end(), 0);
  // Nothing is scored, so any targets will do.
  Forward({.data = {tokens.data(), tokens.data(), positions.data()},
           .sequences = 1},
          std::ssize(tokens));
  const Tensor logits =
      model_->Logits(std::ssize(tokens) - 1).Cols({0, vocab_size_});
  std::vector<std::byte> stored(logits.bytes());
  stream_->Copy(logits.data, stored.data(), logits.bytes());
  RETURN_IF_ERROR(stream_->Synchronize());
  std::vector<float> values(vocab_size_);
  ConvertElements(stored.data(), logits.dtype, values.data(), DType::kF32,
                  vocab_size_);
  return values;
}

void LoadedModel::Forward(const Batch& batch, int64_t sequence_length) {
  const Tensor on_device =
      arena_["batch"].Cols({0, batch.sequences * sequence_length});
  UploadBatch(batch.data, on_device, *stream_);
  model_->Forward(MicroBatch::Over(on_device, sequence_length));
}

}  // namespace lockstep
