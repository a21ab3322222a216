#pragma once

#include <map>
#include <vector>

#include "worker/engine/layers/key_value_cache.h"

namespace lockstep {

// Keeps keys and values in the host's memory, and attends to them there, so it
// serves every back end. Tokens that have none before them stay on the device.
// Errors: they stick to the stream.
class HostKeyValueCache final : public KeyValueCache {
 public:
  // The next pass's tokens follow the first `tokens` of the cached ones.
  void KeepFirst(int64_t tokens) { kept_ = tokens; }

  void Attend(const AttentionLayer& layer, const AttentionForward& op,
              Stream& stream) override;

 private:
  // A row for each token.
  struct Entries {
    std::vector<float> keys;
    std::vector<float> values;
  };

  int64_t kept_ = 0;
  std::map<const AttentionLayer*, Entries> layers_;
};

}  // namespace lockstep
