// What the environment says about the Hub, under huggingface_hub's names.
#pragma once

#include <string>

#include "base/status.h"
#include "hub/http_client.h"

namespace lockstep {

struct HubSettings {
  static absl::StatusOr<HubSettings> FromEnvironment();

  std::string cache_folder;  // Absolute.
  bool offline = false;
  HttpSettings http;
};

}  // namespace lockstep
