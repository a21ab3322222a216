#pragma once

#include <functional>
#include <string>

#include "base/json.h"
#include "server/tracking/mlflow_settings.h"

namespace lockstep {

// MLflow's REST API, within one experiment.
// Threading: one thread at a time.
// Errors: INVALID_ARGUMENT if the server refuses this request in particular.
class MlflowClient {
 public:
  // `on_answer` is called whenever the server has served a request.
  MlflowClient(const MlflowSettings& settings, std::function<bool()> cancelled,
               std::function<void()> on_answer)
      : http_(settings.http, std::move(cancelled)),
        experiment_(settings.experiment),
        on_answer_(std::move(on_answer)) {}

  // `method` is as in "runs/log-batch".
  absl::StatusOr<Json> Post(const std::string& method, const Json& request);

  // Makes the experiment if it is not there.
  absl::StatusOr<std::string> FindExperiment();

 private:
  absl::StatusOr<Json> Send(const std::string& method, const std::string& body);

  HttpClient http_;
  const std::string experiment_;
  const std::function<void()> on_answer_;
};

}  // namespace lockstep
