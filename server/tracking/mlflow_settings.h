#pragma once

#include <optional>
#include <string>

#include "hub/http_client.h"

namespace lockstep {

struct MlflowSettings {
  // From the variables that MLflow's own client reads. None if
  // MLFLOW_TRACKING_URI is not set, and an error if it names no server.
  static absl::StatusOr<std::optional<MlflowSettings>> FromEnvironment();

  HttpSettings http;
  std::string experiment = "lockstep";
};

}  // namespace lockstep
