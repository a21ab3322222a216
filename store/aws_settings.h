// What the AWS_* variables and the AWS CLI's files say.
#pragma once

#include <string>

#include "base/status.h"

namespace lockstep {

struct AwsSettings {
  static absl::StatusOr<AwsSettings> FromEnvironment();

  std::string endpoint;  // With no slash at the end. Empty for Amazon's own.
  std::string region;
  std::string ca_file;  // Empty for the system's.
};

struct AwsCredentials {
  // From the variables, or else from AWS's whole chain, which takes a process.
  static absl::StatusOr<AwsCredentials> Find();

  bool operator==(const AwsCredentials&) const = default;

  std::string key_id;
  std::string secret;
  std::string session_token;
};

}  // namespace lockstep
