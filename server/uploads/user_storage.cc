#include "server/uploads/user_storage.h"

#include <algorithm>
#include <filesystem>

#include "absl/time/clock.h"
#include "base/buckets.h"
#include "base/durable_file.h"
#include "base/file_stamp.h"
#include "base/incoming_file.h"
#include "base/secrets.h"
#include "base/storage_area.h"
#include "base/text.h"
#include "base/units.h"
#include "proto/message_io.h"

namespace lockstep {
namespace {

using internal::StorageLedger;

constexpr int kLedgerVersion = 1;
constexpr const char* kLedgerName = "ledger.json";
constexpr int kMaxLedgerFiles = 200'000;
constexpr size_t kIdDigits = 24;
// How long an upload waits for its job, and how long if its room is wanted.
constexpr absl::Duration kHold = absl::Hours(24);
constexpr absl::Duration kLeastHold = absl::Minutes(10);

std::string InputKey(const std::string& id) { return "inputs/" + id; }

absl::StatusOr<StorageLedger> ReadLedger(const std::string& folder) {
  const std::string path = JoinPath(folder, kLedgerName);
  ASSIGN_OR_RETURN(const std::string json, ReadFile(path, 1 << 30));
  StorageLedger ledger;
  if (!FromJson(json, ledger).ok() || ledger.format_version() < 1)
    return DataLoss("{} is damaged. Remove it, and upload again.", path);
  if (ledger.format_version() > kLedgerVersion)
    return FailedPrecondition(
        "{} has format version {}, but this release reads up to {}. Upgrade "
        "Lockstep.",
        path, ledger.format_version(), kLedgerVersion);
  return ledger;
}

StorageLedger::Folder SortedFolderOf(const FileList& files) {
  StorageLedger::Folder folder;
  for (const v1::File& file : files) {
    StorageLedger::File& entry = *folder.add_files();
    entry.set_name(file.name());
    entry.set_size(file.size());
    entry.set_sha256(file.sha256());
  }
  std::sort(folder.mutable_files()->pointer_begin(),
            folder.mutable_files()->pointer_end(),
            [](const auto* a, const auto* b) { return a->name() < b->name(); });
  return folder;
}

std::string IdOfFolder(const StorageLedger::Folder& folder) {
  Sha256 digest;
  for (const StorageLedger::File& file : folder.files())
    digest.Add(fmt::format("{} {} {}{}", file.sha256(), file.size(),
                           file.name(), '\0'));
  return digest.Finish().substr(0, kIdDigits);
}

int64_t BytesOfFolder(const StorageLedger::Folder& folder) {
  int64_t bytes = 0;
  for (const StorageLedger::File& file : folder.files()) bytes += file.size();
  return bytes;
}

absl::Status CopyBlob(BlobStore& from, const BlobInfo& blob, BlobStore& to,
                      const std::string& key) {
  ASSIGN_OR_RETURN(const std::unique_ptr<BlobWriter> writer, to.Create(key));
  RETURN_IF_ERROR(from.Read(blob, {0, blob.size}, [&](std::string_view piece) {
    return writer->Append(piece);
  }));
  return writer->Commit();
}

// Not by a hard link, which a job that reads the file would take for a change.
absl::StatusOr<bool> CopyFromAny(const std::vector<std::string>& twins,
                                 int64_t size, const std::string& key,
                                 BlobStore& store) {
  for (const std::string& twin : twins) {
    ASSIGN_OR_RETURN(const std::optional<BlobInfo> blob, store.Stat(twin));
    if (!blob || blob->size != size) continue;
    RETURN_IF_ERROR(CopyBlob(store, *blob, store, key));
    return true;
  }
  return false;
}

absl::Status NotAskedFor(const std::string& sha256) {
  return Error(absl::StatusCode::kAborted,
               "The coordinator does not expect that piece of the file {}. "
               "Call CreateFolder, and send what it asks for.",
               Excerpt(sha256, 64));
}

}  // namespace

std::string StoredFolderOf(const std::string& path) {
  const std::string area = StorageAreaOf(path);
  for (const char* kind : {"/inputs/", "/outputs/"}) {
    const std::string prefix = area + kind;
    if (area.empty() || !path.starts_with(prefix)) continue;
    std::string folder = path.substr(0, path.find('/', prefix.size()));
    const std::string id = folder.substr(prefix.size());
    if (id.size() == kIdDigits &&
        id.find_first_not_of("0123456789abcdef") == std::string::npos)
      return folder;
  }
  return "";
}

// Calls that send the same file share it, and each piece counts once.
struct UserStorage::Arrival {
  std::string sha256;
  int64_t size = 0;
  std::string key;
  Mutex mutex;
  std::unique_ptr<IncomingFile> file ABSL_GUARDED_BY(mutex);
  bool is_stored ABSL_GUARDED_BY(mutex) = false;
};

absl::StatusOr<std::unique_ptr<UserStorage>> UserStorage::Open(
    const std::string& area, const std::string& ledger_folder, Needed needed) {
  const bool is_local = !IsBucketPath(area);
  if (is_local && RealPath(area) != area)
    return FailedPrecondition(
        "{} leads through a symbolic link, which the coordinator does not "
        "follow. Name the real folder in --storage.",
        area);
  std::unique_ptr<UserStorage> storage(new UserStorage);
  storage->area_ = area;
  storage->ledger_folder_ = ledger_folder;
  storage->scratch_ = JoinPath(is_local ? area : ledger_folder, "scratch");
  storage->needed_ = std::move(needed);
  const ScopedFileConfinement confinement(storage->OwnPaths());
  ASSIGN_OR_RETURN(storage->store_, BlobStore::Open(area));
  if (IsFolder(storage->scratch_))
    RETURN_IF_ERROR(RemoveRecursively(JoinPath(storage->scratch_, "exports")));
  const MutexLock lock(storage->mutex_);
  if (PathExists(JoinPath(ledger_folder, kLedgerName))) {
    ASSIGN_OR_RETURN(storage->ledger_, ReadLedger(ledger_folder));
  }
  storage->ledger_.set_format_version(kLedgerVersion);
  storage->ledger_.set_location(area);
  return storage;
}

absl::StatusOr<std::string> UserStorage::AreaOfLedger(
    const std::string& ledger_folder) {
  ASSIGN_OR_RETURN(const StorageLedger ledger, ReadLedger(ledger_folder));
  return ledger.location();
}

// Workers write in the area too, and a link of theirs must lead nowhere.
AllowedPaths UserStorage::OwnPaths() const {
  return AllowedPaths({area_, ledger_folder_});
}

std::string UserStorage::InputPath(const std::string& id) const {
  return fmt::format("{}/{}", area_, InputKey(id));
}

// Under an id, so that one job's folder never lies in another's.
std::string UserStorage::OutputPath(const std::string& output_dir) const {
  return fmt::format("{}/outputs/{}/{}", area_,
                     Sha256().Add(output_dir).Finish().substr(0, kIdDigits),
                     FileName(output_dir));
}

std::string UserStorage::PartialPath(const std::string& sha256) const {
  return JoinPath(scratch_, sha256);
}

absl::StatusOr<std::string> UserStorage::NewScratchPath() const {
  const std::string folder = JoinPath(scratch_, "exports");
  RETURN_IF_ERROR(CreateFolders(folder));
  return JoinPath(folder, RandomHex(8));
}

StorageLedger UserStorage::CopyOfLedger() const {
  const MutexLock lock(mutex_);
  return ledger_;
}

absl::Status UserStorage::ChangeLedger(
    const std::function<void(StorageLedger&)>& change) {
  const ScopedFileConfinement confinement{AllowedPaths()};
  const MutexLock lock(mutex_);
  StorageLedger changed = ledger_;
  change(changed);
  RETURN_IF_ERROR(CreateFolders(ledger_folder_));
  RETURN_IF_ERROR(WriteFileDurably(JoinPath(ledger_folder_, kLedgerName),
                                   ToJson(changed, JsonLayout::kOneLine)));
  ledger_ = std::move(changed);
  return absl::OkStatus();
}

absl::Status UserStorage::WriteMarker() {
  const auto write = [&]() -> absl::Status {
    const ScopedFileConfinement confinement{AllowedPaths()};
    RETURN_IF_ERROR(CreateFolders(scratch_));
    ASSIGN_OR_RETURN(const auto marker, store_->Stat(kStorageMarkerName));
    if (marker) return absl::OkStatus();
    return store_->Write(kStorageMarkerName, "{\"format_version\": 1}\n");
  };
  absl::Status written = write();
  if (written.ok() || absl::IsUnavailable(written)) return written;
  return FailedPrecondition(
      "The coordinator cannot write to its --storage. Tell its operator. {}",
      MessageOf(written));
}

absl::StatusOr<v1::CreateFolderResponse> UserStorage::CreateFolder(
    const FileList& files, Limit limit) {
  RETURN_IF_ERROR(CheckFileList(files));
  const StorageLedger::Folder folder = SortedFolderOf(files);
  const std::string id = IdOfFolder(folder);
  const AllowedPaths own = OwnPaths();
  for (const v1::File& file : files)
    RETURN_IF_ERROR(own.Check(JoinPath(InputPath(id), file.name())));
  const std::lock_guard working(work_);
  RETURN_IF_ERROR(WriteMarker());
  const ScopedFileConfinement confinement(own);
  RETURN_IF_ERROR(Reserve(id, folder, limit));
  ASSIGN_OR_RETURN(v1::CreateFolderResponse response, Fill(id, folder));
  RETURN_IF_ERROR(ChangeLedger([&](StorageLedger& ledger) {
    ledger.mutable_folders()->at(id).set_complete(response.missing().empty());
  }));
  if (response.missing().empty()) response.set_id(id);
  RETURN_IF_ERROR(CheckDiskSpace(response));
  return response;
}

// A folder counts in full from here on, so that uploads at the same time cannot
// pass the limit together.
absl::Status UserStorage::Reserve(const std::string& id,
                                  const StorageLedger::Folder& folder,
                                  Limit limit) {
  if (const StorageLedger ledger = CopyOfLedger();
      !ledger.folders().contains(id)) {
    int count = folder.files_size();
    for (const auto& other : ledger.folders())
      count += other.second.files_size();
    if (count > kMaxLedgerFiles)
      return Error(absl::StatusCode::kResourceExhausted,
                   "That would make {} uploaded files of yours, and the limit "
                   "is {}. Delete jobs, or join small files into larger ones.",
                   count, kMaxLedgerFiles);
    RETURN_IF_ERROR(MakeRoom(BytesOfFolder(folder), limit));
  }
  return ChangeLedger([&](StorageLedger& ledger) {
    StorageLedger::Folder& entry = (*ledger.mutable_folders())[id];
    *entry.mutable_files() = folder.files();
    entry.set_held_until(absl::ToUnixSeconds(absl::Now() + kHold));
  });
}

absl::Status UserStorage::MakeRoom(int64_t bytes, Limit limit) {
  if (!limit) return absl::OkStatus();
  int64_t used = 0;
  for (const bool has_cleared : {false, true}) {
    if (has_cleared)
      RETURN_IF_ERROR(RemoveHeldUntil(absl::Now() + kHold - kLeastHold));
    used = 0;
    const StorageLedger ledger = CopyOfLedger();
    for (const auto& folder : ledger.folders())
      used += BytesOfFolder(folder.second);
    ASSIGN_OR_RETURN(const auto outputs, store_->List("outputs"));
    for (const BlobInfo& blob : outputs) used += blob.size;
    if (used + bytes <= *limit) return absl::OkStatus();
  }
  return Error(absl::StatusCode::kResourceExhausted,
               "Your uploads and their jobs' outputs would take {}, but the "
               "cluster's policy allows {}. Free some with `lockstep delete`. "
               "Uploads that no job has taken up give way after 10 minutes.",
               FormatBytes(used + bytes), FormatBytes(*limit));
}

absl::StatusOr<v1::CreateFolderResponse> UserStorage::Fill(
    const std::string& id, const StorageLedger::Folder& folder) {
  ASSIGN_OR_RETURN(const auto listed, store_->List(InputKey(id)));
  std::map<std::string, int64_t> sizes;
  for (const BlobInfo& blob : listed) sizes[blob.key] = blob.size;
  const auto is_there = [&](const std::string& key, int64_t size) {
    return sizes.contains(key) && sizes.at(key) == size;
  };
  std::map<std::string, std::vector<std::string>> twins;  // By SHA-256.
  const StorageLedger ledger = CopyOfLedger();
  for (const auto& [other_id, other] : ledger.folders()) {
    for (const StorageLedger::File& file : other.files()) {
      const std::string key = JoinPath(InputKey(other_id), file.name());
      if (other_id != id || is_there(key, file.size()))
        twins[file.sha256()].push_back(key);
    }
  }
  v1::CreateFolderResponse response;
  for (const StorageLedger::File& file : folder.files()) {
    const std::string key = JoinPath(InputKey(id), file.name());
    const std::string& sha256 = file.sha256();
    if (is_there(key, file.size()) || response.missing().contains(sha256))
      continue;
    ASSIGN_OR_RETURN(const bool copied,
                     CopyFromAny(twins[sha256], file.size(), key, *store_));
    if (copied) continue;
    const auto partial = FileStamp::Of(PartialPath(sha256));
    (*response.mutable_missing())[sha256] =
        partial ? std::min(partial->size, file.size()) : 0;
    const MutexLock lock(mutex_);
    wanted_[sha256].size = file.size();
    wanted_[sha256].key = key;
  }
  return response;
}

// On their way to a bucket, files pass through the disk one at a time.
absl::Status UserStorage::CheckDiskSpace(
    const v1::CreateFolderResponse& response) {
  int64_t bytes = 0;
  const MutexLock lock(mutex_);
  for (const auto& [sha256, offset] : response.missing()) {
    const auto wanted = wanted_.find(sha256);
    if (wanted == wanted_.end()) continue;
    const int64_t left = wanted->second.size - offset;
    bytes = IsBucketPath(area_) ? std::max(bytes, left) : bytes + left;
  }
  std::error_code error;
  const auto available =
      static_cast<int64_t>(std::filesystem::space(scratch_, error).available);
  if (error || bytes <= available) return absl::OkStatus();
  return Error(absl::StatusCode::kResourceExhausted,
               "The upload needs {} in the coordinator's {}, which has {} "
               "free. Delete jobs, or tell its operator.",
               FormatBytes(bytes), scratch_, FormatBytes(available));
}

absl::Status UserStorage::Receive(
    const std::function<bool(v1::FilePiece&)>& read) {
  const ScopedFileConfinement confinement(OwnPaths());
  v1::FilePiece piece;
  for (bool has_piece = read(piece); has_piece;) {
    ASSIGN_OR_RETURN(const auto arrival, Expect(piece.sha256()));
    absl::Status taken;
    do {
      taken = Take(piece, *arrival);
      has_piece = taken.ok() && read(piece);
    } while (has_piece && piece.sha256() == arrival->sha256);
    // The next call to open the file must find all that this one took.
    const MutexLock lock(arrival->mutex);
    if (arrival->file) taken.Update(arrival->file->AwaitWrites());
    if (taken.ok()) continue;
    arrival->file.reset();
    return taken;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<UserStorage::Arrival>> UserStorage::Expect(
    const std::string& sha256) {
  const MutexLock lock(mutex_);
  const auto wanted = wanted_.find(sha256);
  if (wanted == wanted_.end()) return NotAskedFor(sha256);
  std::shared_ptr<Arrival> arrival = wanted->second.arrival.lock();
  if (arrival) return arrival;
  wanted->second.arrival = arrival = std::make_shared<Arrival>();
  arrival->sha256 = sha256;
  arrival->size = wanted->second.size;
  arrival->key = wanted->second.key;
  return arrival;
}

absl::Status UserStorage::Take(v1::FilePiece& piece, Arrival& arrival) {
  const std::string partial = PartialPath(arrival.sha256);
  std::string& data = *piece.mutable_data();
  if (piece.offset() < 0 || piece.offset() > arrival.size - std::ssize(data))
    return InvalidArgument("A piece lies outside the {} bytes of {}.",
                           arrival.size, OneLine(FileName(arrival.key)));
  const MutexLock taking(arrival.mutex);
  if (arrival.is_stored) return absl::OkStatus();
  // It is put back only if all goes well.
  std::unique_ptr<IncomingFile> file = std::move(arrival.file);
  if (!file) {
    ASSIGN_OR_RETURN(file, IncomingFile::Open(partial));
  }
  if (piece.offset() > file->size()) return NotAskedFor(arrival.sha256);
  data.erase(0, file->size() - piece.offset());
  RETURN_IF_ERROR(file->Append(data));
  if (file->size() < arrival.size) {
    arrival.file = std::move(file);
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const std::string sha256, file->Finish());
  if (sha256 != arrival.sha256 || file->size() != arrival.size) {
    RETURN_IF_ERROR(RemoveRecursively(partial));
    return DataLoss(
        "{} arrived with another checksum than it was listed with. Upload it "
        "again.",
        OneLine(FileName(arrival.key)));
  }
  file.reset();
  RETURN_IF_ERROR(PutInPlace(partial, arrival.key));
  arrival.is_stored = true;
  const MutexLock lock(mutex_);
  wanted_.erase(arrival.sha256);
  return absl::OkStatus();
}

absl::Status UserStorage::PutInPlace(const std::string& local,
                                     const std::string& key) {
  if (!IsBucketPath(area_)) {
    const std::string path = JoinPath(area_, key);
    RETURN_IF_ERROR(CreateFolders(ParentFolder(path)));
    return RenameDurably(local, path);
  }
  ASSIGN_OR_RETURN(const auto scratch, BlobStore::Open(scratch_));
  ASSIGN_OR_RETURN(const auto blob, scratch->Stat(FileName(local)));
  if (!blob) return NotAskedFor(FileName(local));
  RETURN_IF_ERROR(CopyBlob(*scratch, *blob, *store_, key));
  return RemoveRecursively(local);
}

absl::Status UserStorage::Admit(
    const std::set<std::string>& input_ids, Limit limit,
    const std::function<absl::StatusOr<bool>()>& queue) {
  const std::lock_guard working(work_);
  const auto prepare = [&]() -> absl::Status {
    RETURN_IF_ERROR(WriteMarker());
    const ScopedFileConfinement confinement(OwnPaths());
    // Or a job could resume from the output of one that was just deleted.
    if (!CopyOfLedger().released_outputs().empty())
      RETURN_IF_ERROR(RemoveHeldUntil(absl::Now()));
    return MakeRoom(0, limit);
  };
  const absl::Status prepared = prepare();
  // Or the caller would not know whether it has a job.
  if (absl::IsUnavailable(prepared))
    return absl::FailedPreconditionError(prepared.message());
  RETURN_IF_ERROR(prepared);
  const StorageLedger ledger = CopyOfLedger();
  for (const std::string& id : input_ids) {
    if (ledger.folders().contains(id) && ledger.folders().at(id).complete())
      continue;
    return FailedPrecondition(
        "The coordinator has no upload \"{}\" of yours. It may have been "
        "removed for want of room, so submit again.",
        Excerpt(id));
  }
  ASSIGN_OR_RETURN(const bool queued, queue());
  if (!queued) return absl::OkStatus();
  // The job stands, and its inputs would only stay a day longer.
  ChangeLedger([&](StorageLedger& changed) {
    for (const std::string& id : input_ids)
      changed.mutable_folders()->at(id).clear_held_until();
  }).IgnoreError();
  return absl::OkStatus();
}

absl::Status UserStorage::ReleaseOutput(const std::string& output_dir) {
  const std::string folder = StoredFolderOf(output_dir);
  if (!folder.starts_with(area_ + "/outputs/")) return absl::OkStatus();
  return ChangeLedger([&](StorageLedger& ledger) {
    if (std::ranges::count(ledger.released_outputs(), folder) == 0)
      ledger.add_released_outputs(folder);
  });
}

absl::StatusOr<bool> UserStorage::RemoveUnneeded() {
  const std::unique_lock working(work_, std::try_to_lock);
  if (!working) return false;
  const ScopedFileConfinement confinement(OwnPaths());
  RETURN_IF_ERROR(RemoveHeldUntil(absl::Now()));
  return true;
}

absl::Status UserStorage::RemoveHeldUntil(absl::Time time) {
  const StorageLedger before = CopyOfLedger();
  if (before.folders().empty() && before.released_outputs().empty())
    return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::set<std::string> needed, needed_());
  for (const std::string& output : before.released_outputs()) {
    if (needed.contains(output)) continue;
    RETURN_IF_ERROR(store_->RemoveFolder("outputs/" + FileName(output)));
    RETURN_IF_ERROR(ChangeLedger([&](StorageLedger& ledger) {
      auto& outputs = *ledger.mutable_released_outputs();
      outputs.erase(std::find(outputs.begin(), outputs.end(), output));
    }));
  }
  std::vector<std::string> ids;
  for (const auto& [id, folder] : before.folders()) {
    if (!needed.contains(InputPath(id)) &&
        folder.held_until() <= absl::ToUnixSeconds(time))
      ids.push_back(id);
  }
  if (ids.empty()) return absl::OkStatus();
  // First, so that a crash leaves no half folder that passes for whole.
  RETURN_IF_ERROR(ChangeLedger([&](StorageLedger& ledger) {
    for (const std::string& id : ids)
      ledger.mutable_folders()->at(id).set_complete(false);
  }));
  for (const std::string& id : ids)
    RETURN_IF_ERROR(store_->RemoveFolder(InputKey(id)));
  RETURN_IF_ERROR(ChangeLedger([&](StorageLedger& ledger) {
    for (const std::string& id : ids) ledger.mutable_folders()->erase(id);
  }));
  return RemovePartialFiles();
}

// Those that no folder waits for. A call that still sends one then fails.
absl::Status UserStorage::RemovePartialFiles() {
  std::set<std::string> awaited;
  const MutexLock lock(mutex_);
  for (const auto& [id, folder] : ledger_.folders()) {
    if (folder.complete()) continue;
    for (const StorageLedger::File& file : folder.files())
      awaited.insert(file.sha256());
  }
  for (auto wanted = wanted_.begin(); wanted != wanted_.end();) {
    const std::string folder =
        StoredFolderOf(JoinPath(area_, wanted->second.key));
    wanted = ledger_.folders().contains(FileName(folder))
                 ? std::next(wanted)
                 : wanted_.erase(wanted);
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(scratch_));
  for (const std::string& name : names) {
    if (IsSha256(name) && !awaited.contains(name))
      RETURN_IF_ERROR(RemoveRecursively(PartialPath(name)));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
