// Paths of the form s3://BUCKET/KEY. The functions of base/file.h and its
// neighbours pass them to the `Buckets` that store/ provides. A bucket has no
// empty folders, and nothing in it can be renamed or opened for writing.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/arithmetic.h"
#include "base/blob_writer.h"
#include "base/file_stamp.h"

namespace lockstep {

inline constexpr std::string_view kBucketScheme = "s3://";

inline bool IsBucketPath(std::string_view path) {
  return path.starts_with(kBucketScheme);
}

inline bool IsAbsolutePath(std::string_view path) {
  return path.starts_with('/') || IsBucketPath(path);
}

// Without ".", ".." or empty names. ".." never leaves the bucket.
std::string CleanBucketPath(const std::string& path);

// One version of an object.
// Threading: any number of threads may read.
// Errors: ABORTED if a part that was not yet read has changed or gone.
class ObjectReader {
 public:
  virtual ~ObjectReader() = default;

  virtual int64_t size() const = 0;
  virtual absl::Status Scan(
      Range bytes, const std::function<void(std::string_view)>& visit) = 0;
};

// Threading: any number of threads may call, and block while the store is down.
class Buckets {
 public:
  // Says whether its caller may still write.
  using Guard = std::function<absl::Status()>;

  // Fails if `path` is outside FileConfinement().
  static absl::StatusOr<Buckets*> For(const std::string& path);
  // Call it before any thread starts. It is never destroyed.
  static void Install(Buckets* buckets);
  virtual ~Buckets() = default;

  // None unless it is a file.
  virtual absl::StatusOr<std::optional<FileStamp>> Stamp(
      const std::string& path) = 0;
  virtual absl::StatusOr<bool> IsFolder(const std::string& path) = 0;
  virtual absl::StatusOr<std::vector<std::string>> List(
      const std::string& folder) = 0;
  virtual absl::StatusOr<std::string> FollowLinks(const std::string& path) = 0;
  // "" if it is no link.
  virtual absl::StatusOr<std::string> ReadLink(const std::string& path) = 0;

  // It stops after `max_bytes`.
  virtual absl::StatusOr<std::string> Read(const std::string& path,
                                           int64_t max_bytes) = 0;
  virtual absl::StatusOr<std::unique_ptr<ObjectReader>> Open(
      const std::string& path) = 0;
  // A whole copy on this machine.
  virtual absl::StatusOr<UniqueFd> Download(const std::string& path) = 0;

  virtual absl::StatusOr<std::unique_ptr<BlobWriter>> Create(
      const std::string& path) = 0;
  // Errors: ALREADY_EXISTS.
  virtual absl::Status WriteNew(const std::string& path,
                                std::string_view bytes) = 0;
  // Never replaces what was written after `guard` last agreed, however long the
  // request is delayed.
  virtual absl::Status WriteGuarded(const std::string& path,
                                    std::string_view bytes,
                                    const Guard& guard) = 0;
  virtual absl::Status WriteLink(const std::string& link,
                                 const std::string& target,
                                 const Guard& guard) = 0;
  virtual absl::Status RemoveRecursively(const std::string& path) = 0;
  // Frees the parts of unfinished files whose paths start with `prefix`.
  virtual absl::Status AbortUploads(const std::string& prefix) = 0;

  // These last until their descriptor is closed, and some seconds past a crash.
  // The lock file starts with `holder`. Errors: ALREADY_EXISTS if it is held.
  virtual absl::StatusOr<UniqueFd> Lock(const std::string& path,
                                        const std::string& holder) = 0;
  virtual absl::StatusOr<UniqueFd> Hold(const std::string& path) = 0;
  virtual absl::StatusOr<bool> IsHeld(const std::string& path) = 0;
};

// Calls `method` with `path` and the other arguments.
template <typename Result, typename... Parameters, typename... Arguments>
Result InBucket(Result (Buckets::*method)(const std::string&, Parameters...),
                const std::string& path, Arguments&&... arguments) {
  ASSIGN_OR_RETURN(Buckets * buckets, Buckets::For(path));
  return (buckets->*method)(path, std::forward<Arguments>(arguments)...);
}

// Functions such as PathExists cannot return an error, so their thread keeps
// it.
void KeepBucketError(const absl::Status& status);

template <typename T>
T ValueOrKeepError(absl::StatusOr<T> result, T fallback) {
  KeepBucketError(result.status());
  return result.ok() ? *std::move(result) : std::move(fallback);
}

// Takes the kept error, and adds it to a failure that it may explain. An outage
// replaces any `status`, since the answers that led to that were wrong.
absl::Status WithKeptBucketError(const absl::Status& status);

// While it lives, this thread's reads from buckets follow a rule.
class ScopedBucketReads {
 public:
  enum Rule : uint8_t {
    // For what is read once: files opened now stay out of the machine's cache.
    kUncached,
    // A folder's listing answers for its files, which saves a request each.
    kReuseListings,
  };

  explicit ScopedBucketReads(Rule rule);
  ScopedBucketReads(const ScopedBucketReads&) = delete;
  ~ScopedBucketReads();

  // A number that is new for each such scope, or 0 outside them.
  static int64_t Active(Rule rule);

 private:
  const Rule rule_;
  const int64_t outer_;
};

}  // namespace lockstep
