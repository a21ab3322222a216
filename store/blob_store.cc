#include "store/blob_store.h"

#include "absl/strings/str_split.h"
#include "base/allowed_paths.h"
#include "base/buckets.h"
#include "base/text.h"
#include "base/units.h"
#include "store/folder_store.h"
#include "store/s3_store.h"

namespace lockstep {

absl::StatusOr<std::unique_ptr<BlobStore>> BlobStore::Open(
    const std::string& location) {
  RETURN_IF_ERROR(FileConfinement().Check(location));
  if (!IsBucketPath(location)) return OpenFolderStore(location);
  ASSIGN_OR_RETURN(const S3Address address, S3Address::Of(location));
  return std::make_unique<S3Store>(address);
}

absl::StatusOr<std::string> BlobStore::ReadAll(const std::string& key,
                                               int64_t max_bytes) {
  constexpr int kMostTries = 5;
  for (int tries = 1;; ++tries) {
    ASSIGN_OR_RETURN(const std::optional<BlobInfo> blob, Stat(key));
    if (!blob)
      return Error(absl::StatusCode::kNotFound, "{} does not exist.", key);
    if (blob->size > max_bytes) {
      return InvalidArgument("{} is over the limit of {} for such a file.", key,
                             FormatBytes(max_bytes));
    }
    std::string bytes;
    absl::Status status =
        Read(*blob, {0, blob->size}, [&](std::string_view piece) {
          bytes += piece;
          return absl::OkStatus();
        });
    if (status.ok()) return bytes;
    if (!absl::IsAborted(status) || tries == kMostTries) return status;
  }
}

absl::Status BlobStore::Write(const std::string& key, std::string_view bytes) {
  ASSIGN_OR_RETURN(const std::unique_ptr<BlobWriter> writer, Create(key));
  RETURN_IF_ERROR(writer->Append(bytes));
  return writer->Commit();
}

absl::Status CheckBlobKey(const std::string& key) {
  const std::vector<std::string> names = absl::StrSplit(key, '/');
  for (const std::string& name : names) {
    if (name.empty() || name == "." || name == ".." ||
        name.find('\0') != std::string::npos) {
      return InvalidArgument(
          "\"{}\" is not the relative path of a file. Use names between single "
          "slashes.",
          Excerpt(OneLine(key)));
    }
  }
  return absl::OkStatus();
}

absl::Status BlobChanged(const std::string& path) {
  return WithBlame(Blame::kNobody,
                   Error(absl::StatusCode::kAborted,
                         "{} was changed or removed meanwhile.", path));
}

}  // namespace lockstep
