#include "worker/inference/device_key_value_cache.h"

namespace lockstep {

absl::StatusOr<std::unique_ptr<DeviceKeyValueCache>>
DeviceKeyValueCache::Allocate(const ModelDescription& model, DType compute,
                              int64_t most_tokens, Device& device) {
  auto cache = std::make_unique<DeviceKeyValueCache>();
  std::map<int, Entries> by_lender;
  for (const TransformerBlock& block : model.blocks) {
    for (const Branch& branch : block) {
      if (const auto* delta = std::get_if<GatedDeltaLayer>(&branch.layer)) {
        const GatedDeltaSpec& spec = delta->spec;
        RecurrentState& own = cache->recurrent_[delta];
        ASSIGN_OR_RETURN(own.tail,
                         cache->NewTensor(compute, spec.convolution_taps - 1,
                                          delta->v.end, device));
        ASSIGN_OR_RETURN(
            own.state,
            cache->NewTensor(DType::kF32, spec.value_heads * spec.key_size,
                             spec.value_size, device));
      }
      const auto* layer = std::get_if<AttentionLayer>(&branch.layer);
      if (layer == nullptr) continue;
      if (layer->spec.borrows()) {
        cache->layers_[layer] = by_lender.at(layer->spec.lender);
        continue;
      }
      ASSIGN_OR_RETURN(
          const Tensor both,
          cache->NewTensor(compute, 2 * most_tokens, layer->k.size(), device));
      by_lender[layer->spec.lender] = cache->layers_[layer] = {
          both.Rows({0, most_tokens}), both.Rows({most_tokens, both.rows})};
    }
  }
  return cache;
}

absl::StatusOr<Tensor> DeviceKeyValueCache::NewTensor(DType dtype, int64_t rows,
                                                      int64_t cols,
                                                      Device& device) {
  ASSIGN_OR_RETURN(Memory memory, device.Allocate(rows * cols * SizeOf(dtype)));
  return Tensor::Dense(memory_.emplace_back(std::move(memory)).get(), dtype,
                       rows, cols);
}

void DeviceKeyValueCache::Attend(const AttentionLayer& layer,
                                 const AttentionForward& op, Stream& stream) {
  const Entries& entries = layers_.at(&layer);
  const Range added{kept_, kept_ + op.k.rows};
  if (!layer.spec.borrows()) {
    stream.Run(Convert{op.k, entries.keys.Rows(added)});
    stream.Run(Convert{op.v, entries.values.Rows(added)});
  }
  // A prompt is a whole sequence, for which there are faster kernels.
  if (kept_ == 0) return stream.Run(op);
  stream.Run(DecodeAttention{.q = op.q,
                             .k = entries.keys.Rows({0, added.end}),
                             .v = entries.values.Rows({0, added.end}),
                             .head_size = op.head_size,
                             .window = op.window,
                             .out = op.out,
                             .scale = op.scale,
                             .log_sum_exp = op.log_sum_exp});
}

}  // namespace lockstep
