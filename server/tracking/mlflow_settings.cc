#include "server/tracking/mlflow_settings.h"

#include "base/environment.h"
#include "base/text.h"

namespace lockstep {

absl::StatusOr<std::optional<MlflowSettings>>
MlflowSettings::FromEnvironment() {
  std::string endpoint = Variable({"MLFLOW_TRACKING_URI"});
  if (endpoint.empty()) return std::nullopt;
  if (OriginOf(endpoint).empty()) {
    return InvalidArgument(
        "MLFLOW_TRACKING_URI is not an http or https address, so jobs are not "
        "tracked. Start `mlflow server`, and give its address.");
  }
  endpoint.erase(endpoint.find_last_not_of('/') + 1);
  MlflowSettings settings{
      .http = {.endpoint = endpoint,
               .token = Variable({"MLFLOW_TRACKING_TOKEN"}),
               .user = Variable({"MLFLOW_TRACKING_USERNAME"}),
               .password = Variable({"MLFLOW_TRACKING_PASSWORD"}),
               .ca_file = Variable(
                   {"MLFLOW_TRACKING_SERVER_CERT_PATH", "CURL_CA_BUNDLE"}),
               .variable = "MLFLOW_TRACKING_URI"}};
  if (const std::string name = Variable({"MLFLOW_EXPERIMENT_NAME"});
      !name.empty())
    settings.experiment = RepairUtf8(name);
  return settings;
}

}  // namespace lockstep
