#include "store/aws_settings.h"

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/allowed_paths.h"
#include "base/environment.h"
#include "base/file.h"
#include "base/machine.h"
#include "base/subprocess.h"

namespace lockstep {
namespace {

// The keys of the chosen profile in ~/.aws/config, without nested ones.
std::map<std::string, std::string> ReadAwsProfile() {
  const ScopedFileConfinement anywhere{AllowedPaths()};
  std::string path = Variable({"AWS_CONFIG_FILE"});
  if (path.empty()) path = Variable({"HOME"}) + "/.aws/config";
  std::string name = Variable({"AWS_PROFILE", "AWS_DEFAULT_PROFILE"});
  if (name.empty()) name = "default";
  const std::vector<std::string> lines =
      absl::StrSplit(ReadFile(path, 1 << 20).value_or(""), '\n');
  const auto strip = [](const std::string& text) {
    return std::string(absl::StripAsciiWhitespace(text));
  };
  std::map<std::string, std::string> keys;
  bool is_chosen = false;
  for (const std::string& line : lines) {
    if (line.starts_with('[')) {
      const std::string section = strip(line.substr(1, line.find(']') - 1));
      is_chosen = section == "profile " + name ||
                  (section == name && name == "default");
    } else if (is_chosen && !line.empty() && absl::ascii_isalpha(line[0])) {
      const std::pair<std::string, std::string> entry =
          absl::StrSplit(line, absl::MaxSplits('=', 1));
      keys[strip(entry.first)] = strip(entry.second);
    }
  }
  return keys;
}

absl::StatusOr<AwsCredentials> AskCredentialChain() {
  const std::string program =
      JoinPath(ExecutableFolder(), "lockstep-aws-credentials");
  if (!PathExists(program)) {
    return FailedPrecondition(
        "this installation lacks {}, so it reads credentials only from "
        "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Set those.",
        program);
  }
  ASSIGN_OR_RETURN(SocketPair sockets, SocketPair::Create());
  ASSIGN_OR_RETURN(
      const auto child,
      Subprocess::Start({.arguments = {program},
                         .descriptors = {{1, sockets.theirs.get()}},
                         .supervised = true}));
  sockets.theirs = {};
  ASSIGN_OR_RETURN(const std::string text,
                   ReadUpTo(sockets.ours.get(), 1 << 16, program));
  const std::vector<std::string> lines = absl::StrSplit(text, '\n');
  if (lines.size() == 4 && !lines[0].empty())
    return AwsCredentials{lines[0], lines[1], lines[2]};
  return FailedPrecondition(
      "this machine has no AWS credentials. Set AWS_ACCESS_KEY_ID and "
      "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give it a role.");
}

bool IsOneWord(const std::string& text) {
  return std::ranges::all_of(text, absl::ascii_isgraph);
}

}  // namespace

absl::StatusOr<AwsSettings> AwsSettings::FromEnvironment() {
  std::map<std::string, std::string> profile = ReadAwsProfile();
  const auto setting = [&](std::initializer_list<const char*> variables,
                           const char* key) {
    const std::string value = Variable(variables);
    return value.empty() ? profile[key] : value;
  };
  AwsSettings settings{
      .endpoint =
          setting({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}, "endpoint_url"),
      .region = setting({"AWS_REGION", "AWS_DEFAULT_REGION"}, "region"),
      .ca_file = setting({"AWS_CA_BUNDLE"}, "ca_bundle")};
  if (settings.region.empty()) settings.region = "us-east-1";
  if (settings.ca_file.empty()) settings.ca_file = Variable({"SSL_CERT_FILE"});
  std::string& endpoint = settings.endpoint;
  if (endpoint.empty() && profile.contains("services")) {
    return FailedPrecondition(
        "the AWS profile has `services`, which Lockstep does not read. Set "
        "AWS_ENDPOINT_URL to the store's address.");
  }
  if (endpoint.empty()) return settings;
  endpoint.erase(endpoint.find_last_not_of('/') + 1);
  // Errors name it, so it may hold no password.
  if ((endpoint.starts_with("http://") || endpoint.starts_with("https://")) &&
      endpoint.find_first_of("@?#") == std::string::npos && IsOneWord(endpoint))
    return settings;
  return FailedPrecondition(
      "AWS_ENDPOINT_URL is not a plain http or https address. Set it to one "
      "such as https://store.example.com, or unset it.");
}

absl::StatusOr<AwsCredentials> AwsCredentials::Find() {
  AwsCredentials found{Variable({"AWS_ACCESS_KEY_ID"}),
                       Variable({"AWS_SECRET_ACCESS_KEY"}),
                       Variable({"AWS_SESSION_TOKEN"})};
  if (found.key_id.empty() || found.secret.empty()) {
    ASSIGN_OR_RETURN(found, AskCredentialChain());
  }
  // A line break would start another header.
  if (IsOneWord(found.key_id + found.session_token)) return found;
  return FailedPrecondition(
      "the AWS key id or session token holds a space or a line break. Remove "
      "that.");
}

}  // namespace lockstep
