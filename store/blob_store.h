// Named byte strings in a local folder or under a prefix of an S3 bucket.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "base/arithmetic.h"
#include "base/blob_writer.h"
#include "base/status.h"

namespace lockstep {

struct BlobInfo {
  std::string key;
  int64_t size = 0;
  std::string version;  // Differs once the blob has other contents.
  absl::Time modified;
};

// A key is a relative path: names between single slashes, none "." or "..".
// Threading: any number of threads may call.
// Errors: NOT_FOUND for a missing blob, and INVALID_ARGUMENT for a bad key.
// A bucket's calls are retried, so they can block for long before they give
// UNAVAILABLE: hold no lock over them.
class BlobStore {
 public:
  using Sink = std::function<absl::Status(std::string_view)>;

  // `location` is a folder or "s3://BUCKET/PREFIX", and need not exist. It must
  // be within FileConfinement().
  static absl::StatusOr<std::unique_ptr<BlobStore>> Open(
      const std::string& location);
  virtual ~BlobStore() = default;

  // None if there is no such blob.
  virtual absl::StatusOr<std::optional<BlobInfo>> Stat(
      const std::string& key) = 0;
  // All that lies under the key `folder`, or everything for "", sorted by key.
  virtual absl::StatusOr<std::vector<BlobInfo>> List(
      const std::string& folder) = 0;
  // Shows `sink` the pieces of `bytes` in order, in constant memory. An error
  // from it ends the read. Errors: ABORTED if the blob is no longer of that
  // version.
  virtual absl::Status Read(const BlobInfo& blob, Range bytes,
                            const Sink& sink) = 0;

  virtual absl::StatusOr<std::unique_ptr<BlobWriter>> Create(
      const std::string& key) = 0;
  // Writes a small blob only if the present one is of `version`, or for "" only
  // if there is none. Of several callers one wins, and gets the new version.
  // Errors: ABORTED for the others.
  virtual absl::StatusOr<std::string> WriteIf(const std::string& key,
                                              std::string_view bytes,
                                              const std::string& version) = 0;
  // A missing blob is no error.
  virtual absl::Status Remove(const std::string& key) = 0;
  // Also removes what killed writers have left there.
  virtual absl::Status RemoveFolder(const std::string& folder) = 0;

  // Refuses a blob of more than `max_bytes`.
  absl::StatusOr<std::string> ReadAll(const std::string& key,
                                      int64_t max_bytes);
  absl::Status Write(const std::string& key, std::string_view bytes);
};

absl::Status CheckBlobKey(const std::string& key);

// The ABORTED of Read and WriteIf.
absl::Status BlobChanged(const std::string& path);

}  // namespace lockstep
