#pragma once

#include <optional>
#include <string>

#include "data/text_codec.h"
#include "lockstep/internal/worker_task.pb.h"
#include "worker/engine/parameter_source.h"

namespace lockstep {

// What `eval` and `sample` run: a model's folder, an adapter's, a checkpoint or
// a name on the Hub, as one plain model where that is no larger.
struct ModelSource {
  static absl::StatusOr<ModelSource> Open(
      const internal::InferenceOptions& options);

  ModelDescription Describe() const {
    return unmerged ? ModelDescription::FrozenWithAdapters(shape, *unmerged)
                    : ModelDescription::Frozen(shape);
  }

  v1::ModelShape shape;
  ParameterSource weights;  // For that description.
  TextSettings text;
  std::optional<v1::JobSpec> job;  // If Lockstep trained it.
  // Set if its adapters are applied as in training.
  std::optional<v1::ModelSpec> unmerged;
};

}  // namespace lockstep
