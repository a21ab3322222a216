#include "hub/hub_settings.h"

#include <strings.h>

#include <algorithm>

#include "base/environment.h"
#include "base/file.h"

namespace lockstep {
namespace {

// The variable's path with "~" expanded, or else `name` in `folder`, or "" if
// there is no such folder either.
std::string PathVariable(std::initializer_list<const char*> names,
                         const std::string& folder, std::string_view name) {
  const std::string path = Variable(names);
  if (path.empty()) return folder.empty() ? "" : JoinPath(folder, name);
  const bool in_home = path == "~" || path.starts_with("~/");
  return in_home ? Variable({"HOME"}) + path.substr(1) : path;
}

bool IsTrue(const std::string& value) {
  const auto words = {"1", "on", "yes", "true"};
  return std::any_of(words.begin(), words.end(), [&](const char* word) {
    return strcasecmp(value.c_str(), word) == 0;
  });
}

absl::StatusOr<std::string> ReadToken(const std::string& path) {
  constexpr int64_t kMaxTokenBytes = 16 << 10;
  constexpr std::string_view kSpaces = " \t\r\n";
  std::string token = Variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  const std::string source = token.empty() ? path : "HF_TOKEN";
  if (token.empty() && PathExists(path)) {
    ASSIGN_OR_RETURN(token, ReadFile(path, kMaxTokenBytes, Pipes::kAllowed));
  }
  token.erase(0, token.find_first_not_of(kSpaces));
  token.erase(token.find_last_not_of(kSpaces) + 1);
  // A line break would start another header.
  if (std::any_of(token.begin(), token.end(),
                  [](char c) { return c <= ' ' || c > '~'; })) {
    return InvalidArgument(
        "{} holds more than an access token. Put only the token there.",
        source);
  }
  return token;
}

}  // namespace

absl::StatusOr<HubSettings> HubSettings::FromEnvironment() {
  const std::string caches =
      PathVariable({"XDG_CACHE_HOME"}, Variable({"HOME"}), ".cache");
  const std::string home = PathVariable({"HF_HOME"}, caches, "huggingface");
  const std::string cache =
      PathVariable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home, "hub");
  if (cache.empty()) {
    return FailedPrecondition(
        "There is nowhere to keep models, because HOME is not set. Set HF_HOME "
        "to a folder.");
  }
  HubSettings settings;
  settings.cache_folder = AbsolutePath(cache);
  settings.offline =
      IsTrue(Variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}));
  if (settings.offline) return settings;

  HttpSettings& http = settings.http;
  http.endpoint = Variable({"HF_ENDPOINT"});
  if (http.endpoint.empty()) http.endpoint = "https://huggingface.co";
  http.endpoint.erase(http.endpoint.find_last_not_of('/') + 1);
  if (OriginOf(http.endpoint).empty()) {
    return InvalidArgument(
        "HF_ENDPOINT is not an http or https address. Set it to one such as "
        "https://huggingface.co, or unset it.");
  }
  ASSIGN_OR_RETURN(http.token,
                   ReadToken(PathVariable({"HF_TOKEN_PATH"}, home, "token")));
  http.ca_file =
      Variable({"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"});
  http.ca_folder = Variable({"SSL_CERT_DIR"});
  const int64_t seconds =
      std::strtoll(Variable({"HF_HUB_DOWNLOAD_TIMEOUT"}).c_str(), nullptr, 10);
  if (seconds > 0) http.stall_timeout = absl::Seconds(seconds);
  return settings;
}

}  // namespace lockstep
