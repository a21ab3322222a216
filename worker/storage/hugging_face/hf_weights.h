#pragma once

#include <functional>
#include <string>

#include "worker/engine/parameter_source.h"

namespace lockstep {

struct HfWeights {
  // Reads straight from the files, a piece at a time.
  ParameterSource source;
  // Of the tensors, however they are split into files. It reads them all.
  std::function<absl::StatusOr<std::string>()> checksum;
};

// Opens a Hugging Face folder's safetensors, whole or sharded, and checks that
// they hold exactly the tensors that `shape` calls for, before any tokens are
// added.
absl::StatusOr<HfWeights> OpenHfWeights(const std::string& folder,
                                        const v1::ModelShape& shape);

// The same for a PEFT folder, and the tensors of the model's adapter.
absl::StatusOr<HfWeights> OpenPeftWeights(const std::string& folder,
                                          const ModelDescription& model);

}  // namespace lockstep
