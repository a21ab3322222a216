// Hugging Face's config.json, as transformers 4 and 5 write it.
#pragma once

#include <string>

#include "base/dtype.h"
#include "base/status.h"
#include "lockstep/v1/model_shape.pb.h"

namespace lockstep {

struct ModelConfig {
  v1::ModelShape shape;
  std::string json;
  bool asks_for_dropout = false;
};

// Refuses, by name, every architecture and option that the engine would not
// compute as transformers does. `path` only names the file in errors.
absl::StatusOr<ModelConfig> ParseModelConfig(const std::string& json,
                                             const std::string& path);

absl::StatusOr<ModelConfig> ReadModelConfig(const std::string& model_dir);

// `json` made true of an export of `shape` in `dtype`, and readable by both
// versions.
absl::StatusOr<std::string> ExportModelConfig(const std::string& json,
                                              const v1::ModelShape& shape,
                                              DType dtype);

// Whether the model's files do, whatever the job then trains them in.
inline bool StoresExpertsInMxfp4(const v1::ModelShape& shape) {
  return shape.experts().in_mxfp4();
}

}  // namespace lockstep
