#include "store/folder_store.h"

#include <algorithm>

#include "base/durable_file.h"
#include "base/file_lock.h"
#include "base/file_stamp.h"
#include "base/input_file.h"
#include "base/secrets.h"
#include "base/symlink.h"

namespace lockstep {
namespace {

// Starts the names of the files that are not blobs.
constexpr std::string_view kScratchPrefix = ".lockstep-scratch-";

std::optional<BlobInfo> BlobAt(const std::string& path,
                               const std::string& key) {
  const std::optional<FileStamp> stamp = FileStamp::Of(path);
  if (!stamp || IsFolder(path)) return std::nullopt;
  return BlobInfo{.key = key,
                  .size = stamp->size,
                  .version = fmt::format("{}-{}-{}", stamp->id.inode,
                                         stamp->size, stamp->modified_ns),
                  .modified = absl::FromUnixNanos(stamp->modified_ns)};
}

// Under a name of its own at first, since two may write one key.
class FolderBlobWriter : public BlobWriter {
 public:
  FolderBlobWriter(DurableFile file, std::string scratch, std::string path)
      : file_(std::move(file)),
        scratch_(std::move(scratch)),
        path_(std::move(path)) {}

  absl::Status Append(std::string_view bytes) override {
    return file_.Append(bytes);
  }

  absl::Status Commit() override {
    RETURN_IF_ERROR(file_.Commit());
    absl::Status renamed = RenameDurably(scratch_, path_);
    if (!renamed.ok()) RemoveRecursively(scratch_).IgnoreError();
    return renamed;
  }

 private:
  DurableFile file_;
  const std::string scratch_;
  const std::string path_;
};

class FolderStore : public BlobStore {
 public:
  explicit FolderStore(std::string root) : root_(std::move(root)) {}

  absl::StatusOr<std::optional<BlobInfo>> Stat(
      const std::string& key) override {
    ASSIGN_OR_RETURN(const std::string path, PathOf(key));
    return BlobAt(path, key);
  }

  absl::StatusOr<std::vector<BlobInfo>> List(
      const std::string& folder) override {
    if (!folder.empty()) RETURN_IF_ERROR(CheckBlobKey(folder));
    std::vector<BlobInfo> blobs;
    RETURN_IF_ERROR(Collect(folder, blobs));
    std::ranges::sort(blobs, {}, &BlobInfo::key);
    return blobs;
  }

  absl::Status Read(const BlobInfo& blob, Range bytes,
                    const Sink& sink) override {
    constexpr int64_t kPieceBytes = 1 << 20;
    ASSIGN_OR_RETURN(const std::string path, PathOf(blob.key));
    const absl::StatusOr<InputFile> file = InputFile::Open(path);
    if (VersionAt(path) != blob.version) return BlobChanged(path);
    RETURN_IF_ERROR(file.status());
    bytes = Intersection(bytes, file->whole());
    std::string piece;
    for (int64_t at = bytes.begin; at < bytes.end; at += kPieceBytes) {
      const Range part{at, std::min(at + kPieceBytes, bytes.end)};
      piece.resize(part.size());
      RETURN_IF_ERROR(file->Read(part, piece.data()));
      RETURN_IF_ERROR(sink(piece));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<BlobWriter>> Create(
      const std::string& key) override {
    ASSIGN_OR_RETURN(const std::string path, PathOf(key));
    RETURN_IF_ERROR(CreateFoldersDurably(ParentFolder(path)));
    const std::string scratch = ScratchPath(path, RandomHex(8));
    ASSIGN_OR_RETURN(DurableFile file, DurableFile::Create(scratch));
    return std::make_unique<FolderBlobWriter>(std::move(file), scratch, path);
  }

  absl::StatusOr<std::string> WriteIf(const std::string& key,
                                      std::string_view bytes,
                                      const std::string& version) override {
    ASSIGN_OR_RETURN(const std::string path, PathOf(key));
    RETURN_IF_ERROR(CreateFoldersDurably(ParentFolder(path)));
    const std::string lock_path = ScratchPath(path, "lock");
    ASSIGN_OR_RETURN(const UniqueFd lock, WaitForLock(lock_path));
    const absl::Status written =
        VersionAt(path) == version ? Write(key, bytes) : BlobChanged(path);
    std::string now = VersionAt(path);
    RemoveRecursively(lock_path).IgnoreError();
    RETURN_IF_ERROR(written);
    return now;
  }

  absl::Status Remove(const std::string& key) override {
    ASSIGN_OR_RETURN(const std::string path, PathOf(key));
    return IsFolder(path) ? absl::OkStatus() : RemoveRecursively(path);
  }

  absl::Status RemoveFolder(const std::string& folder) override {
    ASSIGN_OR_RETURN(const std::string path,
                     folder.empty() ? root_ : PathOf(folder));
    return IsFolder(path) ? RemoveRecursively(path) : absl::OkStatus();
  }

 private:
  static std::string VersionAt(const std::string& path) {
    return BlobAt(path, "").value_or(BlobInfo()).version;
  }

  static std::string ScratchPath(const std::string& beside,
                                 const std::string& name) {
    return JoinPath(ParentFolder(beside), std::string(kScratchPrefix) + name);
  }

  static absl::Status CreateFoldersDurably(const std::string& folder) {
    if (IsFolder(folder)) return absl::OkStatus();
    RETURN_IF_ERROR(CreateFoldersDurably(ParentFolder(folder)));
    RETURN_IF_ERROR(CreateFolders(folder));
    // The parent of the root may be out of bounds.
    SyncFolder(ParentFolder(folder)).IgnoreError();
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> PathOf(const std::string& key) const {
    RETURN_IF_ERROR(CheckBlobKey(key));
    return JoinPath(root_, key);
  }

  absl::Status Collect(const std::string& folder,
                       std::vector<BlobInfo>& blobs) const {
    if (!IsFolder(JoinPath(root_, folder))) return absl::OkStatus();
    ASSIGN_OR_RETURN(const std::vector<std::string> names,
                     ListFolder(JoinPath(root_, folder)));
    for (const std::string& name : names) {
      if (name.starts_with(kScratchPrefix)) continue;
      const std::string key = JoinPath(folder, name);
      const std::string path = JoinPath(root_, key);
      if (std::optional<BlobInfo> blob = BlobAt(path, key)) {
        blobs.push_back(*std::move(blob));
      } else if (ReadLink(path).empty()) {
        RETURN_IF_ERROR(Collect(key, blobs));
      }
    }
    return absl::OkStatus();
  }

  const std::string root_;
};

}  // namespace

std::unique_ptr<BlobStore> OpenFolderStore(const std::string& folder) {
  return std::make_unique<FolderStore>(AbsolutePath(folder));
}

}  // namespace lockstep
