#include "store/blob_cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <future>

#include "absl/time/clock.h"
#include "base/allowed_paths.h"
#include "base/cache_folder.h"
#include "base/file_lock.h"
#include "base/sha256.h"
#include "base/units.h"

namespace lockstep {
namespace {

constexpr int64_t kCacheBlockBytes = 8 << 20;
constexpr int64_t kBlocksAtOnce = 8;
constexpr const char* kBlocksSuffix = ".blocks";

struct CachedCopy {
  absl::Time used;
  int64_t disk_bytes;
  std::string path;
};

// The least recently used first.
std::vector<CachedCopy> ListCopies(const std::string& folder) {
  std::vector<CachedCopy> copies;
  for (const std::string& name :
       ListFolder(folder).value_or(std::vector<std::string>())) {
    const std::string path = JoinPath(folder, name);
    struct stat facts {};
    if (name.find('.') == std::string::npos && stat(path.c_str(), &facts) == 0)
      copies.push_back(
          {absl::FromTimeT(facts.st_mtime), facts.st_blocks * 512, path});
  }
  std::ranges::sort(copies, {}, &CachedCopy::used);
  return copies;
}

bool RemoveCopyUnlessOpen(const std::string& path) {
  return RemoveFileUnlessHeld(path).value_or(false) &&
         RemoveRecursively(path + kBlocksSuffix).ok();
}

bool HasRoom(const std::string& folder, int64_t bytes) {
  std::error_code error;
  const auto disk = std::filesystem::space(folder, error);
  // Some network file systems give no size.
  return error || disk.capacity == 0 ||
         std::cmp_greater_equal(disk.available, bytes);
}

// A job may be about to read a recent copy again, so that goes only for room.
absl::Status MakeRoom(const std::string& folder, int64_t bytes) {
  // Under the cache's lock. A job may open thousands of files.
  static absl::Time last_pruned = absl::InfinitePast();
  if (absl::Now() - last_pruned < absl::Minutes(1) && HasRoom(folder, bytes))
    return absl::OkStatus();
  last_pruned = absl::Now();
  ASSIGN_OR_RETURN(const double limit, CacheLimitBytes(folder));
  const std::vector<CachedCopy> copies = ListCopies(folder);
  int64_t total = bytes;
  for (const CachedCopy& copy : copies) total += copy.disk_bytes;
  for (const CachedCopy& copy : copies) {
    const bool is_surplus = static_cast<double>(total) > limit &&
                            absl::Now() - copy.used > absl::Hours(1);
    if ((is_surplus || !HasRoom(folder, bytes)) &&
        RemoveCopyUnlessOpen(copy.path))
      total -= copy.disk_bytes;
  }
  if (HasRoom(folder, bytes)) return absl::OkStatus();
  return FailedPrecondition("{} has no room for {}.", folder,
                            FormatBytes(bytes));
}

absl::StatusOr<std::unique_ptr<CachedBlob>> OpenCopy(const S3Store& store,
                                                     const BlobInfo& blob) {
  // The caller was held to the object's own path.
  const ScopedFileConfinement anywhere{AllowedPaths()};
  const std::string folder = JoinPath(CacheFolder(), "objects");
  RETURN_IF_ERROR(CreatePrivateCacheFolder(folder));
  const std::string identity =
      fmt::format("{} {} {} {}", S3Endpoint(), blob.version, blob.size,
                  store.root().Child(blob.key).Path());
  const std::string path = JoinPath(folder, Sha256().Add(identity).Finish());
  ASSIGN_OR_RETURN(const UniqueFd lock,
                   WaitForLock(JoinPath(folder, kLockFileName)));
  const std::optional<FileStamp> found = FileStamp::Of(path);
  if (!found || found->size != blob.size) {
    RETURN_IF_ERROR(RemoveRecursively(path + kBlocksSuffix));
    RETURN_IF_ERROR(MakeRoom(folder, blob.size));
  }
  ASSIGN_OR_RETURN(UniqueFd data, OpenFile(path, O_RDWR | O_CREAT));
  ASSIGN_OR_RETURN(UniqueFd blocks,
                   OpenFile(path + kBlocksSuffix, O_RDWR | O_CREAT));
  if (ftruncate(data.get(), blob.size) != 0) return SystemError("size", path);
  flock(data.get(), LOCK_SH);
  futimens(data.get(), nullptr);
  return std::make_unique<CachedBlob>(store, blob, path, std::move(data),
                                      std::move(blocks));
}

absl::Status AsCopyFault(const absl::Status& status, const S3Address& object) {
  return WithBlame(
      Blame::kNode,
      FailedPrecondition("This machine cannot keep a copy of {}. {} Free some "
                         "space, or set LOCKSTEP_CACHE_DIR to another folder.",
                         object.Path(), MessageOf(status)));
}

}  // namespace

absl::StatusOr<std::unique_ptr<CachedBlob>> CachedBlob::Open(
    const S3Store& store, const BlobInfo& blob) {
  absl::StatusOr<std::unique_ptr<CachedBlob>> copy = OpenCopy(store, blob);
  if (copy.ok()) return copy;
  return AsCopyFault(copy.status(), store.root().Child(blob.key));
}

CachedBlob::CachedBlob(S3Store store, BlobInfo blob, std::string path,
                       UniqueFd data, UniqueFd blocks)
    : store_(std::move(store)),
      blob_(std::move(blob)),
      path_(std::move(path)),
      data_(std::move(data)),
      blocks_(std::move(blocks)) {}

bool CachedBlob::Has(int64_t block) const {
  char present = 0;
  return pread(blocks_.get(), &present, 1, block) == 1 && present != 0;
}

absl::Status CachedBlob::Fetch(int64_t block) {
  const auto fault = [&] {
    return AsCopyFault(SystemError("write", path_),
                       store_.root().Child(blob_.key));
  };
  // A lock belongs to an open file, so each thread opens its own. Without one,
  // the block is only downloaded twice.
  const UniqueFd turn(
      open((path_ + kBlocksSuffix).c_str(), O_RDWR | O_CLOEXEC));
  struct flock byte {};
  byte.l_type = F_WRLCK;
  byte.l_start = block;
  byte.l_len = 1;
  fcntl(turn.get(), F_OFD_SETLKW, &byte);
  if (Has(block)) return absl::OkStatus();
  const Range bytes = Block(blob_.size, kCacheBlockBytes, block);
  int64_t at = bytes.begin;
  RETURN_IF_ERROR(store_.Read(blob_, bytes, [&](std::string_view piece) {
    while (!piece.empty()) {
      const ssize_t count = pwrite(data_.get(), piece.data(), piece.size(), at);
      if (count < 0) return fault();
      piece.remove_prefix(count);
      at += count;
    }
    return absl::OkStatus();
  }));
  const char present = 1;
  return fdatasync(data_.get()) == 0 &&
                 pwrite(blocks_.get(), &present, 1, block) == 1
             ? absl::OkStatus()
             : fault();
}

absl::Status CachedBlob::Require(int64_t block) {
  if (Has(block)) return absl::OkStatus();
  // One connection is slow, so a reader that goes in order gets several.
  const int64_t end = block > 0 && Has(block - 1)
                          ? std::min(block + kBlocksAtOnce,
                                     CeilDiv(blob_.size, kCacheBlockBytes))
                          : block;
  std::vector<std::future<absl::Status>> ahead;
  for (int64_t next = block + 1; next < end; ++next) {
    ahead.push_back(
        std::async(std::launch::async, [this, next] { return Fetch(next); }));
  }
  return Fetch(block);
}

absl::Status CachedBlob::Scan(
    Range bytes, const std::function<void(std::string_view)>& visit) {
  constexpr int64_t kPieceBytes = 1 << 20;
  std::string piece;
  for (int64_t at = bytes.begin; at < bytes.end;) {
    const int64_t block = at / kCacheBlockBytes;
    RETURN_IF_ERROR(Require(block));
    piece.resize(std::min({at + kPieceBytes, (block + 1) * kCacheBlockBytes,
                           bytes.end}) -
                 at);
    const ssize_t count = pread(data_.get(), piece.data(), piece.size(), at);
    if (count < 0) return WithBlame(Blame::kNode, SystemError("read", path_));
    if (count == 0) return BlobChanged(path_);
    visit(std::string_view(piece).substr(0, count));
    at += count;
  }
  return absl::OkStatus();
}

absl::StatusOr<UniqueFd> CachedBlob::TakeWhole() {
  for (int64_t block = 0; block < CeilDiv(blob_.size, kCacheBlockBytes);
       ++block)
    RETURN_IF_ERROR(Require(block));
  return std::move(data_);
}

}  // namespace lockstep
