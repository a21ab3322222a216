#include "store/s3_client.h"

#include <curl/curl.h>
#include <tinyxml2.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <random>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "base/buckets.h"
#include "base/logging.h"
#include "base/sha256.h"
#include "base/text.h"
#include "store/aws_settings.h"

namespace lockstep {
namespace {

constexpr size_t kMaxAnswerBytes = 16 << 20;
constexpr absl::Duration kLongestPause = absl::Seconds(5);

std::atomic<int64_t> s3_activity = 0;
thread_local bool counts_as_activity = true;

bool IsHostName(const std::string& name) {
  return !name.empty() && absl::ascii_isalnum(name[0]) &&
         std::ranges::all_of(name, [](char c) {
           return absl::ascii_isalnum(c) || c == '-' || c == '.' || c == '_';
         });
}

std::string UrlEscaped(const std::string& text) {
  const std::unique_ptr<char, void (*)(void*)> escaped(
      curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())),
      curl_free);
  return escaped.get();
}

// What a process's requests share. It is never destroyed, since threads may
// send until the process ends.
class S3Session {
 public:
  static S3Session& Get() {
    static auto* const kSession = new S3Session;
    return *kSession;
  }

  const absl::StatusOr<AwsSettings>& settings() const { return settings_; }

  // Temporary ones are replaced some minutes before they expire.
  absl::StatusOr<AwsCredentials> Credentials(bool afresh) {
    const std::lock_guard lock(credentials_mutex_);
    const absl::Duration lifetime = afresh              ? absl::ZeroDuration()
                                    : credentials_.ok() ? absl::Minutes(2)
                                                        : absl::Seconds(5);
    if (absl::Now() - credentials_time_ < lifetime) return credentials_;
    absl::StatusOr<AwsCredentials> found = AwsCredentials::Find();
    if (found.ok() || !credentials_.ok()) credentials_ = std::move(found);
    credentials_time_ = absl::Now();
    return credentials_;
  }

  std::string RegionOf(const std::string& bucket) {
    const std::lock_guard lock(mutex_);
    return regions_.try_emplace(bucket, settings_->region).first->second;
  }

  void SetRegion(const std::string& bucket, const std::string& region) {
    const std::lock_guard lock(mutex_);
    regions_[bucket] = region;
  }

  // Each handle keeps its connection open.
  CURL* TakeHandle() {
    const std::lock_guard lock(mutex_);
    if (idle_.empty()) return curl_easy_init();
    CURL* handle = idle_.back();
    idle_.pop_back();
    return handle;
  }

  void ReturnHandle(CURL* handle) {
    curl_easy_reset(handle);
    const std::lock_guard lock(mutex_);
    idle_.push_back(handle);
  }

  // Since when all requests have failed, so that a command's tenth request does
  // not wait as long as its first.
  absl::Time NoteFailure() {
    const std::lock_guard lock(mutex_);
    const absl::Time now = absl::Now();
    if (now - last_failure_ > 2 * kLongestPause) first_failure_ = now;
    last_failure_ = now;
    return first_failure_;
  }

  void NoteAnswer() {
    const std::lock_guard lock(mutex_);
    last_failure_ = absl::InfinitePast();
  }

  bool IsWarningDue() {
    const std::lock_guard lock(mutex_);
    if (absl::Now() - last_warning_ < absl::Minutes(1)) return false;
    last_warning_ = absl::Now();
    return true;
  }

 private:
  S3Session() { curl_global_init(CURL_GLOBAL_DEFAULT); }

  const absl::StatusOr<AwsSettings> settings_ = AwsSettings::FromEnvironment();

  std::mutex credentials_mutex_;
  absl::StatusOr<AwsCredentials> credentials_;
  absl::Time credentials_time_ = absl::InfinitePast();

  std::mutex mutex_;
  std::map<std::string, std::string> regions_;
  std::vector<CURL*> idle_;
  absl::Time first_failure_;
  absl::Time last_failure_ = absl::InfinitePast();
  absl::Time last_warning_ = absl::InfinitePast();
};

S3Patience& ProcessPatience() {
  static auto* const kPatience = new S3Patience;
  return *kPatience;
}

std::string UrlOf(const S3Request& request, const std::string& endpoint,
                  const std::string& region) {
  const std::string& bucket = request.object.bucket;
  const std::string amazon = fmt::format(
      "s3.{}.amazonaws.com{}", region, region.starts_with("cn-") ? ".cn" : "");
  // Amazon's certificate covers one label before its own name.
  const bool fits_in_host = bucket.find_first_of("._") == std::string::npos &&
                            bucket == absl::AsciiStrToLower(bucket);
  std::string url = !endpoint.empty() ? endpoint + "/" + bucket
                    : fits_in_host    ? "https://" + bucket + "." + amazon
                                      : "https://" + amazon + "/" + bucket;
  if (!request.query.contains("prefix")) {
    url += "/" +
           absl::StrReplaceAll(UrlEscaped(request.object.key), {{"%2F", "/"}});
  }
  // libcurl 7.88 signs the query as it stands, so it is sorted and has each
  // "=".
  char separator = '?';
  for (const auto& [name, value] : request.query)
    url += std::exchange(separator, '&') + name + "=" + UrlEscaped(value);
  return url;
}

// One try of a request. It advances the request's range as bytes arrive.
class S3Exchange {
 public:
  S3Exchange(S3Session& session, S3Request& request)
      : session_(session), request_(request), curl_(session.TakeHandle()) {}
  S3Exchange(const S3Exchange&) = delete;
  ~S3Exchange() {
    session_.ReturnHandle(curl_);
    curl_slist_free_all(headers_);
  }

  // Errors: UNAVAILABLE if the connection failed.
  absl::StatusOr<S3Response> Perform(const AwsCredentials& credentials,
                                     const std::string& region) {
    Describe(region);
    Sign(credentials, region);
    const CURLcode code = curl_easy_perform(curl_);
    if (code == CURLE_PEER_FAILED_VERIFICATION ||
        code == CURLE_SSL_CACERT_BADFILE) {
      return FailedPrecondition(
          "the store's certificate is not trusted. Set AWS_CA_BUNDLE to a file "
          "of the certificates to trust.");
    }
    if (code != CURLE_OK)
      return absl::UnavailableError(curl_easy_strerror(code));
    response_.code = Code();
    if (request_.sink && response_.succeeded() && request_.bytes.size() > 0)
      return absl::UnavailableError("The answer was cut short");
    return std::move(response_);
  }

  const absl::Status& sink_status() const { return sink_status_; }

 private:
  int Code() const {
    long code = 0;
    curl_easy_getinfo(curl_, CURLINFO_RESPONSE_CODE, &code);
    return static_cast<int>(code);
  }

  void AddHeader(const std::string& line) {
    headers_ = curl_slist_append(headers_, line.c_str());
  }

  void Describe(const std::string& region) {
    constexpr long kConnectSeconds = 10;
    constexpr long kStallSeconds = 60;
    const AwsSettings& settings = *session_.settings();
    const std::string_view method = request_.method;
    curl_easy_setopt(curl_, CURLOPT_URL,
                     UrlOf(request_, settings.endpoint, region).c_str());
    curl_easy_setopt(curl_, CURLOPT_CUSTOMREQUEST, request_.method);
    curl_easy_setopt(curl_, CURLOPT_NOBODY, method == "HEAD" ? 1L : 0L);
    if (method == "PUT" || method == "POST") {
      curl_easy_setopt(curl_, CURLOPT_POSTFIELDSIZE_LARGE,
                       static_cast<curl_off_t>(request_.body.size()));
      curl_easy_setopt(curl_, CURLOPT_POSTFIELDS,
                       request_.body.empty() ? "" : request_.body.data());
      AddHeader("Content-Type: application/octet-stream");
    }
    if (request_.sink) {
      AddHeader(fmt::format("Range: bytes={}-{}", request_.bytes.begin,
                            request_.bytes.end - 1));
    }
    for (const std::string& line : request_.headers) AddHeader(line);
    curl_easy_setopt(curl_, CURLOPT_USERAGENT, "lockstep");
    curl_easy_setopt(curl_, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl_, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
    curl_easy_setopt(curl_, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl_, CURLOPT_LOW_SPEED_TIME, kStallSeconds);
    curl_easy_setopt(curl_, CURLOPT_BUFFERSIZE, 256L << 10);
    curl_easy_setopt(curl_, CURLOPT_HEADERFUNCTION, OnHeader);
    curl_easy_setopt(curl_, CURLOPT_HEADERDATA, this);
    curl_easy_setopt(curl_, CURLOPT_WRITEFUNCTION, OnBody);
    curl_easy_setopt(curl_, CURLOPT_WRITEDATA, this);
    curl_easy_setopt(curl_, CURLOPT_XFERINFOFUNCTION, OnTick);
    curl_easy_setopt(curl_, CURLOPT_NOPROGRESS, 0L);
    if (!settings.ca_file.empty())
      curl_easy_setopt(curl_, CURLOPT_CAINFO, settings.ca_file.c_str());
  }

  void Sign(const AwsCredentials& credentials, const std::string& region) {
    AddHeader("x-amz-content-sha256: " + Sha256().Add(request_.body).Finish());
    if (!credentials.session_token.empty())
      AddHeader("x-amz-security-token: " + credentials.session_token);
    curl_easy_setopt(curl_, CURLOPT_HTTPHEADER, headers_);
    curl_easy_setopt(curl_, CURLOPT_AWS_SIGV4,
                     fmt::format("aws:amz:{}:s3", region).c_str());
    curl_easy_setopt(curl_, CURLOPT_USERNAME, credentials.key_id.c_str());
    curl_easy_setopt(curl_, CURLOPT_PASSWORD, credentials.secret.c_str());
  }

  static size_t OnHeader(char* data, size_t /*one*/, size_t size, void* self) {
    const std::string line(data, size);
    if (const size_t colon = line.find(':'); colon != std::string::npos) {
      static_cast<S3Exchange*>(self)
          ->response_.headers[absl::AsciiStrToLower(line.substr(0, colon))] =
          std::string(absl::StripAsciiWhitespace(line.substr(colon + 1)));
    }
    return size;
  }

  static size_t OnBody(char* data, size_t /*one*/, size_t size, void* self) {
    return static_cast<S3Exchange*>(self)->Take({data, size}) ? size : 0;
  }

  static int OnTick(void* /*unused*/, curl_off_t /*to_receive*/,
                    curl_off_t /*received*/, curl_off_t /*to_send*/,
                    curl_off_t /*sent*/) {
    if (counts_as_activity) ++s3_activity;
    return 0;
  }

  bool Take(std::string_view piece) {
    if (!request_.sink || Code() / 100 != 2) {
      response_.body += piece;
      return response_.body.size() <= kMaxAnswerBytes;
    }
    if ((Code() != 206 && first_byte_ > 0) ||
        std::ssize(piece) > request_.bytes.size()) {
      sink_status_ = FailedPrecondition(
          "The store ignored the range of a request for {}. Use one that "
          "supports ranges.",
          request_.object.Path());
      return false;
    }
    request_.bytes.begin += std::ssize(piece);
    sink_status_ = request_.sink(piece);
    return sink_status_.ok();
  }

  S3Session& session_;
  S3Request& request_;
  const int64_t first_byte_ = request_.bytes.begin;
  CURL* const curl_;
  curl_slist* headers_ = nullptr;
  S3Response response_;
  absl::Status sink_status_;
};

// Of the store's words only its code is shown: messages can quote credentials.
void ReadErrorCode(const S3Request& request, S3Response& response) {
  // The completion of an upload can fail after its 200 has been sent.
  if (response.succeeded() && std::string_view(request.method) != "POST")
    return;
  const auto records = XmlRecords(response.body, "");
  if (records.empty() || !records[0].contains("Code")) return;
  response.error_code = Excerpt(OneLine(records[0].at("Code")));
  if (response.succeeded()) response.code = 500;
}

bool IsWorthAnotherTry(const S3Response& response) {
  return std::ranges::count(std::array{408, 429, 500, 502, 503, 504},
                            response.code) > 0 ||
         response.error_code == "RequestTimeout" ||
         response.error_code == "OperationAborted" ||
         response.error_code == "ConditionalRequestConflict";
}

std::string DescribeAnswer(const S3Response& response) {
  return fmt::format("HTTP {}{}{}", response.code,
                     response.error_code.empty() ? "" : " ",
                     response.error_code);
}

absl::Status RefusalOf(const S3Response& response) {
  const auto refusal = [&](absl::StatusCode code, std::string_view advice) {
    return Error(code, "the store answered {}. {}", DescribeAnswer(response),
                 advice);
  };
  if (response.error_code == "RequestTimeTooSkewed")
    return refusal(absl::StatusCode::kPermissionDenied,
                   "Set this machine's clock.");
  if (response.code == 401 || response.code == 403 ||
      response.error_code == "ExpiredToken")
    return refusal(absl::StatusCode::kPermissionDenied,
                   "Check this machine's AWS credentials, and their rights.");
  if (response.error_code == "NoSuchBucket")
    return refusal(absl::StatusCode::kFailedPrecondition,
                   "Check the bucket's name, or create it.");
  if (response.code == 404)
    return refusal(absl::StatusCode::kNotFound, "Check the path.");
  return refusal(absl::StatusCode::kFailedPrecondition,
                 "Check AWS_ENDPOINT_URL and AWS_REGION, and that the store "
                 "has room and supports conditional writes.");
}

// Says whether the request is worth sending again with what it has learned.
bool CorrectSession(S3Session& session, const S3Request& request,
                    const S3Response& response, const AwsCredentials& used,
                    const std::string& region) {
  if (response.code != 301 && response.code != 400 && response.code != 403)
    return false;
  if (const std::string actual = response.Header("x-amz-bucket-region");
      IsHostName(actual) && actual != region) {
    session.SetRegion(request.object.bucket, actual);
    return true;
  }
  return !used.session_token.empty() &&
         session.Credentials(/*afresh=*/true).value_or(used) != used;
}

// With full jitter, so that the ranks of a job do not all return at once.
void BackOff(int failures) {
  thread_local std::minstd_rand random{std::random_device()()};
  const absl::Duration most = std::min(
      kLongestPause, absl::Milliseconds(50) * (1 << std::min(failures, 10)));
  const absl::Time end =
      absl::Now() + most * std::uniform_real_distribution()(random);
  for (absl::Time now; (now = absl::Now()) < end; ++s3_activity)
    absl::SleepFor(std::min(end - now, absl::Milliseconds(200)));
}

// Waits before another try, or gives up. `problem` is a whole sentence.
absl::Status AwaitNextTry(const std::string& problem, int failures,
                          absl::Time failing_since) {
  const S3Patience& patience = ProcessPatience();
  const absl::Duration waited = absl::Now() - failing_since;
  if (waited >= patience.limit) {
    absl::Status gave_up = WithBlame(
        Blame::kNobody,
        Error(absl::StatusCode::kUnavailable,
              "{} Check that the store is up, and AWS_ENDPOINT_URL.", problem));
    if (patience.on_exhausted) patience.on_exhausted(gave_up);
    return gave_up;
  }
  if (waited > 2 * kLongestPause && S3Session::Get().IsWarningDue()) {
    LogWarning("{} Trying again for up to {}.", problem,
               absl::FormatDuration(patience.limit));
  }
  BackOff(failures);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<S3Address> S3Address::Of(const std::string& path) {
  const std::string rest = CleanBucketPath(path).substr(kBucketScheme.size());
  const size_t slash = rest.find('/');
  S3Address address{rest.substr(0, slash),
                    slash == std::string::npos ? "" : rest.substr(slash + 1)};
  if (IsHostName(address.bucket)) return address;
  // It is not quoted, since it may hold a password.
  return InvalidArgument(
      "An s3:// path must start with a bucket's name, as in "
      "s3://BUCKET/PREFIX. The store's address and credentials come only from "
      "each machine's AWS_* variables.");
}

S3Address S3Address::Child(const std::string& name) const {
  return {bucket, key.empty() || name.empty() ? key + name : key + "/" + name};
}

std::string S3Address::Path() const {
  return fmt::format("{}{}{}{}", kBucketScheme, bucket, key.empty() ? "" : "/",
                     key);
}

std::string S3Response::Header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

absl::StatusOr<S3Response> SendToS3(S3Request request) {
  constexpr int kMostCorrections = 3;
  S3Session& session = S3Session::Get();
  const std::string context =
      fmt::format("Cannot {} {}", request.action, request.object.Path());
  RETURN_IF_ERROR(WithContext(context, session.settings().status()));
  absl::Time failing_since = absl::InfiniteFuture();
  for (int failures = 0, corrections = 0;;) {
    const auto credentials = session.Credentials(/*afresh=*/false);
    RETURN_IF_ERROR(WithContext(context, credentials.status()));
    const std::string region = session.RegionOf(request.object.bucket);
    const int64_t first_byte = request.bytes.begin;
    S3Exchange exchange(session, request);
    absl::StatusOr<S3Response> response =
        exchange.Perform(*credentials, region);
    RETURN_IF_ERROR(exchange.sink_status());
    if (request.sink && request.bytes.size() == 0)
      response = S3Response{.code = 206};
    if (!response.ok() && !absl::IsUnavailable(response.status()))
      return WithContext(context, response.status());
    if (response.ok()) ReadErrorCode(request, *response);
    if (response.ok() && !IsWorthAnotherTry(*response)) {
      session.NoteAnswer();
      if (++corrections <= kMostCorrections &&
          CorrectSession(session, request, *response, *credentials, region))
        continue;
      response->was_retried = failures > 0;
      if (!response->succeeded())
        response->failure = WithContext(context, RefusalOf(*response));
      return response;
    }
    if (request.bytes.begin > first_byte) {
      session.NoteAnswer();
      failing_since = absl::InfiniteFuture();
      failures = 0;
    }
    failing_since = std::min(failing_since, session.NoteFailure());
    RETURN_IF_ERROR(
        AwaitNextTry(fmt::format("{} at {}: {}.", context, S3Endpoint(),
                                 response.ok() ? DescribeAnswer(*response)
                                               : MessageOf(response.status())),
                     failures++, failing_since));
  }
}

void SetS3Patience(S3Patience patience) {
  ProcessPatience() = std::move(patience);
}

int64_t S3Activity() { return s3_activity; }

void ExcludeThreadFromS3Activity() { counts_as_activity = false; }

std::string S3Endpoint() {
  const absl::StatusOr<AwsSettings>& settings = S3Session::Get().settings();
  return settings.ok() && !settings->endpoint.empty() ? settings->endpoint
                                                      : "Amazon S3";
}

std::vector<std::map<std::string, std::string>> XmlRecords(
    const std::string& xml, const std::string& element) {
  std::vector<std::map<std::string, std::string>> records;
  tinyxml2::XMLDocument document;
  if (document.Parse(xml.data(), xml.size()) != tinyxml2::XML_SUCCESS ||
      document.RootElement() == nullptr)
    return records;
  const auto add = [&](const tinyxml2::XMLElement* parent) {
    auto& record = records.emplace_back();
    for (const auto* child = parent->FirstChildElement(); child != nullptr;
         child = child->NextSiblingElement())
      record[child->Name()] = child->GetText() ? child->GetText() : "";
  };
  const tinyxml2::XMLElement* root = document.RootElement();
  if (element.empty()) {
    add(root);
    return records;
  }
  for (const auto* child = root->FirstChildElement(element.c_str());
       child != nullptr; child = child->NextSiblingElement(element.c_str()))
    add(child);
  return records;
}

}  // namespace lockstep
