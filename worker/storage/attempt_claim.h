#pragma once

#include <fcntl.h>

#include <string>

#include "base/buckets.h"
#include "base/file.h"

namespace lockstep {

// Creates an empty file, which must be new.
inline absl::Status CreateMarker(const std::string& path) {
  if (IsBucketPath(path)) return InBucket(&Buckets::WriteNew, path, "");
  return OpenFile(path, O_WRONLY | O_CREAT | O_EXCL).status();
}

// A file with a random name in an attempt's folder. While it is there, that
// path still leads to the folder that the attempt claimed, and not to one that
// was made in its place.
struct AttemptClaim {
  std::string folder() const { return ParentFolder(marker); }

  absl::Status Check() const {
    if (PathExists(marker)) return absl::OkStatus();
    return Lost(ParentFolder(ParentFolder(folder())));
  }

  static absl::Status Lost(const std::string& output_dir) {
    return FailedPrecondition(
        "{} was removed, or taken over by a later start of the job, so this "
        "one stops.",
        output_dir);
  }

  std::string marker;
};

}  // namespace lockstep
