#include "base/buckets.h"

#include <array>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/allowed_paths.h"

namespace lockstep {
namespace {

Buckets* installed_buckets = nullptr;
thread_local absl::Status kept_bucket_error;
thread_local std::array<int64_t, 2> active_read_scopes{};
thread_local int64_t read_scopes_opened = 0;

}  // namespace

std::string CleanBucketPath(const std::string& path) {
  const std::vector<std::string> parts =
      absl::StrSplit(path.substr(kBucketScheme.size()), '/');
  std::vector<std::string> names = {parts.front()};
  for (size_t i = 1; i < parts.size(); ++i) {
    if (parts[i] == "..") {
      if (names.size() > 1) names.pop_back();
    } else if (!parts[i].empty() && parts[i] != ".") {
      names.push_back(parts[i]);
    }
  }
  return std::string(kBucketScheme) + absl::StrJoin(names, "/");
}

absl::StatusOr<Buckets*> Buckets::For(const std::string& path) {
  RETURN_IF_ERROR(FileConfinement().Check(path));
  if (installed_buckets != nullptr) return installed_buckets;
  return InvalidArgument(
      "{} is in a bucket, which this program cannot use. Name a local path.",
      path);
}

void Buckets::Install(Buckets* buckets) { installed_buckets = buckets; }

void KeepBucketError(const absl::Status& status) {
  if (kept_bucket_error.ok() || absl::IsUnavailable(status))
    kept_bucket_error = status;
}

absl::Status WithKeptBucketError(const absl::Status& status) {
  absl::Status kept = std::exchange(kept_bucket_error, absl::OkStatus());
  if (absl::IsUnavailable(kept)) return kept;
  if (status.ok() || kept.ok() ||
      MessageOf(status).find(MessageOf(kept)) != std::string::npos)
    return status;
  absl::Status both(status.code(), MessageOf(status) + " " + MessageOf(kept));
  const std::optional<Blame> blame = BlameOf(status);
  return blame ? WithBlame(*blame, both) : both;
}

ScopedBucketReads::ScopedBucketReads(Rule rule)
    : rule_(rule),
      outer_(std::exchange(active_read_scopes[rule], ++read_scopes_opened)) {}

ScopedBucketReads::~ScopedBucketReads() { active_read_scopes[rule_] = outer_; }

int64_t ScopedBucketReads::Active(Rule rule) {
  return active_read_scopes[rule];
}

}  // namespace lockstep
