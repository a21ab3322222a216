#pragma once

#include <map>
#include <memory>
#include <vector>

#include "worker/engine/layers/key_value_cache.h"

namespace lockstep {

// Keeps one document's keys, values and recurrent states in a device's memory.
// Ownership: borrows the model's layers. Errors: they stick to the stream.
class DeviceKeyValueCache final : public KeyValueCache {
 public:
  static absl::StatusOr<std::unique_ptr<DeviceKeyValueCache>> Allocate(
      const ModelDescription& model, DType compute, int64_t most_tokens,
      Device& device);

  // A recurrent state cannot go back, so it keeps all its tokens or none.
  bool CanKeepSome() const { return recurrent_.empty(); }
  // The next pass's tokens follow the first `tokens` of the cached ones.
  void KeepFirst(int64_t tokens) { kept_ = tokens; }

  void Attend(const AttentionLayer& layer, const AttentionForward& op,
              Stream& stream) override;
  RecurrentState StateOf(const GatedDeltaLayer& layer) override {
    return recurrent_.at(&layer);
  }

 private:
  // A row for each token.
  struct Entries {
    Tensor keys;
    Tensor values;
  };

  absl::StatusOr<Tensor> NewTensor(DType dtype, int64_t rows, int64_t cols,
                                   Device& device);

  int64_t kept_ = 0;
  std::vector<Memory> memory_;
  std::map<const AttentionLayer*, Entries> layers_;
  std::map<const GatedDeltaLayer*, RecurrentState> recurrent_;
};

}  // namespace lockstep
