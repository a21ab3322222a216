#pragma once

#include <functional>
#include <map>
#include <string>

#include "model/peft.h"
#include "model/safetensors.h"
#include "worker/engine/parameter_source.h"
#include "worker/storage/hugging_face/tensor_reader.h"

namespace lockstep {

// What a checkpoint with a vision tower has besides the language model.
struct Wrapping {
  // The name that a tensor of the language model has there.
  std::string StoredName(const std::string& name) const;

  std::map<std::string, FileTensor> other_tensors;
  // Published files start those names with "language_model.", unlike
  // transformers' modules.
  bool has_published_names = false;
};

struct HfWeights {
  // Reads straight from the files, a piece at a time.
  ParameterSource source;
  // Of the tensors, however they are split into files. It reads them all.
  std::function<absl::StatusOr<std::string>()> checksum;
  Wrapping wrapping;
};

// Opens a Hugging Face folder's safetensors, whole or sharded, and checks that
// they hold exactly the tensors that `shape` calls for, before any tokens are
// added. Any whole tables in `adapter` take the place of the folder's.
absl::StatusOr<HfWeights> OpenHfWeights(const std::string& folder,
                                        const v1::ModelShape& shape,
                                        const PeftAdapter* adapter = nullptr);

// The same for a PEFT folder, and the trained tensors of the model's adapter.
// The source leaves alone the rows of tokens that the folder has none for.
absl::StatusOr<HfWeights> OpenPeftWeights(const PeftAdapter& adapter,
                                          const ModelDescription& model);

}  // namespace lockstep
