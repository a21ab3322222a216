// Signed and retried requests to an S3-compatible store. libcurl signs them.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "store/blob_store.h"

namespace lockstep {

struct S3Address {
  // Of "s3://BUCKET/KEY". The key may be empty.
  static absl::StatusOr<S3Address> Of(const std::string& path);

  S3Address Child(const std::string& name) const;
  std::string Path() const;

  std::string bucket;
  std::string key;
};

struct S3Request {
  const char* method = "GET";
  S3Address object;
  std::string_view action;  // For errors, as in "Cannot read ...".
  // With a query of a "prefix", that takes the place of the object's key.
  std::map<std::string, std::string> query;
  std::vector<std::string> headers;
  std::string_view body;
  // With a sink, these bytes go there, each once however often it is retried.
  Range bytes;
  BlobStore::Sink sink;
};

struct S3Response {
  bool succeeded() const { return code >= 200 && code < 300; }
  // `name` is in lower case. "" if there is no such header.
  std::string Header(const std::string& name) const;

  int code = 0;
  std::map<std::string, std::string> headers;
  std::string body;
  std::string error_code;  // Such as "NoSuchKey".
  // If so, an earlier try may have taken effect.
  bool was_retried = false;
  // Unless it succeeded, what to tell the user.
  absl::Status failure;
};

// An answer of any code but those worth another try.
// Threading: any number of threads may call.
// Errors: UNAVAILABLE once the store has failed for longer than the patience.
absl::StatusOr<S3Response> SendToS3(S3Request request);

struct S3Patience {
  absl::Duration limit = absl::Seconds(10);
  // Called with the error when that has run out. It may end the process.
  std::function<void(const absl::Status&)> on_exhausted;
};

// Call it before any thread starts.
void SetS3Patience(S3Patience patience);

// Grows while requests are under way, so that waiting is not taken for a hang.
int64_t S3Activity();
// For a thread that would otherwise make a hung process seem alive.
void ExcludeThreadFromS3Activity();

// Tells apart the stores that one machine may use.
std::string S3Endpoint();

// The text of the children of each `element` under the root of an XML answer,
// by their names. For an `element` of "", of the root's own children.
std::vector<std::map<std::string, std::string>> XmlRecords(
    const std::string& xml, const std::string& element);

}  // namespace lockstep
