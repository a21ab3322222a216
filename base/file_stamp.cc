#include "base/file_stamp.h"

#include <sys/stat.h>

#include "base/buckets.h"

namespace lockstep {
namespace {

FileStamp StampFrom(const struct stat& facts) {
  // Unsigned, since a time centuries away may wrap but must not overflow.
  const auto nanoseconds = [](const timespec& time) {
    return static_cast<int64_t>(
        static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec);
  };
  return {.id = {facts.st_dev, facts.st_ino},
          .size = facts.st_size,
          .modified_ns = nanoseconds(facts.st_mtim),
          .changed_ns = nanoseconds(facts.st_ctim)};
}

}  // namespace

std::optional<FileStamp> FileStamp::Of(const std::string& path) {
  if (IsBucketPath(path)) {
    return ValueOrKeepError(InBucket(&Buckets::Stamp, path),
                            std::optional<FileStamp>());
  }
  struct stat facts {};
  if (stat(path.c_str(), &facts) != 0) return std::nullopt;
  return StampFrom(facts);
}

std::optional<FileStamp> FileStamp::Of(const UniqueFd& fd) {
  struct stat facts {};
  if (fstat(fd.get(), &facts) != 0) return std::nullopt;
  return StampFrom(facts);
}

bool IsFileAt(const UniqueFd& fd, const std::string& path) {
  const std::optional<FileStamp> opened = FileStamp::Of(fd);
  const std::optional<FileStamp> named = FileStamp::Of(path);
  return opened && named && opened->id == named->id;
}

}  // namespace lockstep
