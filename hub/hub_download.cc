#include "hub/hub_download.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "absl/time/clock.h"
#include "base/durable_file.h"
#include "base/json.h"
#include "base/logging.h"
#include "hub/hub_cache.h"
#include "hub/hub_client.h"
#include "hub/hub_settings.h"

namespace lockstep {
namespace {

constexpr int kRetries = 3;
constexpr absl::Duration kPollInterval = absl::Milliseconds(50);

constexpr const char* kConfig = "config.json";
constexpr const char* kTokenizer = "tokenizer.json";
constexpr const char* kWeights = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";
// The two that make a cached snapshot usable come last, so that an interrupted
// download does not pass for a whole one.
constexpr const char* kSmallFiles[] = {"added_tokens.json",
                                       "chat_template.jinja",
                                       "chat_template.json",
                                       "generation_config.json",
                                       "merges.txt",
                                       "preprocessor_config.json",
                                       "processor_config.json",
                                       "special_tokens_map.json",
                                       "tokenizer.model",
                                       "tokenizer_config.json",
                                       "vocab.json",
                                       kTokenizer,
                                       kConfig};

absl::StatusOr<std::set<std::string>> ShardsOf(const std::string& snapshot) {
  const std::string path = JoinPath(snapshot, kIndex);
  ASSIGN_OR_RETURN(const Json index, ReadJsonObject(path));
  const Json& map = Member(index, "weight_map");
  const auto is_shard = [](const Json& value) {
    const auto* name = value.get_ptr<const std::string*>();
    return name != nullptr && IsPlainPath(*name) &&
           name->ends_with(".safetensors");
  };
  if (!map.is_object() || map.empty() ||
      !std::all_of(map.begin(), map.end(), is_shard)) {
    return InvalidArgument(
        "{}: weight_map must name .safetensors files inside the model's own "
        "folder. Use another revision or model.",
        path);
  }
  std::set<std::string> shards;
  for (const Json& name : map) shards.insert(name.get<std::string>());
  return shards;
}

// The cached snapshot, if it has enough to be of use.
std::optional<std::string> FindSnapshot(const HubCache& cache, bool weights) {
  const std::optional<std::string> commit = cache.Commit();
  if (!commit) return std::nullopt;
  const std::string folder = cache.SnapshotFolder(*commit);
  const auto has = [&](const std::string& name) {
    return PathExists(JoinPath(folder, name));
  };
  const auto has_shards = [&] {
    const auto shards = ShardsOf(folder);
    return shards.ok() && std::all_of(shards->begin(), shards->end(), has);
  };
  const bool usable = weights ? has(kConfig) && (has(kWeights) || has_shards())
                              : has(kConfig) || has(kTokenizer);
  return usable ? std::optional(folder) : std::nullopt;
}

absl::Status CheckContents(const std::set<std::string>& files, bool weights) {
  if (!files.contains(kConfig) && (weights || !files.contains(kTokenizer))) {
    return FailedPrecondition(
        "It has no config.json. Name a whole model in transformers' format, "
        "not an adapter or a GGUF file.");
  }
  if (!weights || files.contains(kWeights) || files.contains(kIndex)) {
    return absl::OkStatus();
  }
  for (const std::string& file : files) {
    if (file.starts_with("pytorch_model") && file.ends_with(".bin")) {
      return FailedPrecondition(
          "Its weights are only pickles (pytorch_model.bin), which are not "
          "read because they can run code. Use a revision with safetensors, "
          "or convert it with transformers' save_pretrained.");
    }
  }
  return FailedPrecondition(
      "It has neither {} nor {}. Name a model with safetensors weights.",
      kWeights, kIndex);
}

absl::Status AsHubCacheFault(const absl::Status& status) {
  return WithBlame(Blame::kNode, status);
}

// The Hub names a large file for its SHA-256, and a small one for git's hash,
// which is as long in a repository that uses SHA-256.
absl::Status CheckDigest(const std::string& path, const RemoteFile& file) {
  const std::string& etag = file.etag;
  if (etag.size() != 64 ||
      etag.find_first_not_of("0123456789abcdef") != std::string::npos)
    return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string digest, Sha256Of(path));
  if (digest == etag) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string git_digest,
                   Sha256Of(path, fmt::format("blob {}{}", file.size, '\0')));
  if (git_digest == etag) return absl::OkStatus();
  return DataLoss(
      "What arrived does not match its SHA-256. Check any proxy and the disk, "
      "then try again.");
}

std::optional<RepoListing> KeptListing(const HubCache& cache) {
  const std::optional<std::string> commit = cache.Commit();
  const auto files = commit ? cache.Listing(*commit) : std::nullopt;
  return files ? std::optional(RepoListing{*commit, *files}) : std::nullopt;
}

absl::Status NotCached(const RepoName& repo, const std::string& text,
                       const HubSettings& settings) {
  return AsHubCacheFault(FailedPrecondition(
      "{} is not complete in {}, and HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is "
      "set. Unset it to download the {}.",
      text, settings.cache_folder, repo.kind()));
}

class Download {
 public:
  Download(const RepoName& repo, const HubCache& cache, HttpSettings http,
           const HubOptions& options)
      : repo_(repo),
        cache_(cache),
        options_(options),
        client_(repo, HttpClient(std::move(http), options.cancelled)) {}

  absl::StatusOr<std::string> Run() {
    std::optional<std::string> cached;
    RETURN_IF_ERROR(Retry([&]() -> absl::Status {
      absl::StatusOr<RepoListing> listing = List();
      if (listing.ok()) listing_ = *listing;
      if (!absl::IsUnavailable(listing.status())) return listing.status();
      cached = FindSnapshot(cache_, options_.weights);
      if (!cached) return listing.status();
      LogWarning("Using the cached copy of {}. {}", repo_.id(),
                 MessageOf(listing.status()));
      return absl::OkStatus();
    }));
    if (cached) return *cached;

    RETURN_IF_ERROR(CheckContents(listing_.files, options_.weights));
    RETURN_IF_ERROR(FetchSmallFiles());
    if (options_.weights) RETURN_IF_ERROR(FetchWeights());
    // Last, so that until now the revision still names the previous snapshot.
    RETURN_IF_ERROR(KeepCommit());
    return snapshot();
  }

  absl::StatusOr<RepoListing> ListFiles() {
    RETURN_IF_ERROR(Retry([&]() -> absl::Status {
      absl::StatusOr<RepoListing> listing = List();
      if (const auto kept = KeptListing(cache_);
          kept && absl::IsUnavailable(listing.status())) {
        LogWarning("Using the cached copy of {}. {}", repo_.id(),
                   MessageOf(listing.status()));
        listing = *kept;
      }
      if (listing.ok()) listing_ = *listing;
      return listing.status();
    }));
    RETURN_IF_ERROR(KeepCommit());
    return listing_;
  }

  // Of the commit that the repository's name has.
  absl::StatusOr<std::string> FetchPinned(const std::string& name) {
    listing_.commit = repo_.revision;
    RETURN_IF_ERROR(Fetch(name));
    return JoinPath(snapshot(), name);
  }

 private:
  absl::Status KeepCommit() const {
    if (cache_.Commit() == listing_.commit) return absl::OkStatus();
    ASSIGN_OR_RETURN(const UniqueFd lock, Lock(HubCache::kRefsLock));
    return AsHubCacheFault(cache_.SetCommit(listing_.commit));
  }

  std::string snapshot() const {
    return cache_.SnapshotFolder(listing_.commit);
  }

  // Of a node's workers, which all ask for one commit, one asks the Hub. A
  // cache that cannot be written may still be complete, so that is no error
  // here.
  absl::StatusOr<RepoListing> List() {
    const auto kept = [&] {
      return IsCommitHash(repo_.revision) ? cache_.Listing(repo_.revision)
                                          : std::nullopt;
    };
    if (const auto files = kept()) return RepoListing{repo_.revision, *files};
    absl::StatusOr<UniqueFd> lock = UniqueFd();
    if (IsCommitHash(repo_.revision)) lock = Lock(HubCache::kListingLock);
    if (const auto files = kept()) return RepoListing{repo_.revision, *files};
    ASSIGN_OR_RETURN(RepoListing listing, client_.List());
    if (!IsCommitHash(repo_.revision)) lock = Lock(HubCache::kListingLock);
    if (lock.ok())
      cache_.KeepListing(listing.commit, listing.files).IgnoreError();
    return listing;
  }

  absl::Status Pause(absl::Duration duration) const {
    for (; duration > absl::ZeroDuration(); duration -= kPollInterval) {
      if (options_.cancelled && options_.cancelled()) {
        return absl::CancelledError("The download was cancelled.");
      }
      absl::SleepFor(std::min(duration, kPollInterval));
    }
    return absl::OkStatus();
  }

  // An attempt that got further into a file than any before does not count.
  absl::Status Retry(const std::function<absl::Status()>& attempt) {
    constexpr int kMostDoublings = 5;
    absl::Duration waited;
    for (int failures = 0;; ++failures) {
      const int64_t before = furthest_byte_;
      absl::Status status = attempt();
      if (furthest_byte_ > before) {
        failures = 0;
        waited = absl::ZeroDuration();
      }
      const std::optional<absl::Duration> asked = client_.TakeRequestedWait();
      if (!absl::IsUnavailable(status)) return status;
      const absl::Duration pause =
          asked.value_or(absl::ZeroDuration()) +
          options_.retry_pause * (1 << std::min(failures, kMostDoublings));
      waited += pause;
      if (asked ? waited > options_.patience : failures >= kRetries)
        return status;
      if (asked)
        LogWarning("{} Waiting {}.", MessageOf(status),
                   absl::FormatDuration(pause));
      RETURN_IF_ERROR(Pause(pause));
    }
  }

  absl::StatusOr<UniqueFd> Lock(const std::string& name) const {
    for (int polls = 0;; ++polls) {
      absl::StatusOr<UniqueFd> lock = cache_.TryLock(name);
      RETURN_IF_ERROR(AsHubCacheFault(lock.status()));
      if (lock->valid()) return lock;
      if (polls == absl::Seconds(2) / kPollInterval) {
        LogInfo("Waiting for another download of {}.", repo_.id());
      }
      RETURN_IF_ERROR(Pause(kPollInterval));
    }
  }

  absl::Status FetchSmallFiles() {
    for (const std::string& name : listing_.files) {
      if (name.starts_with("additional_chat_templates/") &&
          name.ends_with(".jinja") && IsPlainPath(name)) {
        RETURN_IF_ERROR(Fetch(name));
      }
    }
    for (const char* name : kSmallFiles) {
      if (listing_.files.contains(name)) RETURN_IF_ERROR(Fetch(name));
    }
    return absl::OkStatus();
  }

  absl::Status FetchWeights() {
    if (listing_.files.contains(kWeights)) return Fetch(kWeights);
    RETURN_IF_ERROR(Fetch(kIndex));
    ASSIGN_OR_RETURN(const auto shards, ShardsOf(snapshot()));
    for (const std::string& shard : shards) {
      if (!listing_.files.contains(shard)) {
        return FailedPrecondition(
            "{} names {}, which the model lacks. Use another revision.", kIndex,
            shard);
      }
    }
    for (const std::string& shard : shards) RETURN_IF_ERROR(Fetch(shard));
    return absl::OkStatus();
  }

  absl::Status Fetch(const std::string& name) {
    const std::string path = JoinPath(snapshot(), name);
    if (PathExists(path)) return absl::OkStatus();
    // Before the first request, so that those who wait for it need make none.
    ASSIGN_OR_RETURN(const UniqueFd lock,
                     Lock("lockstep-" + Checksum().Add(name).Hex()));
    if (PathExists(path)) return absl::OkStatus();
    furthest_byte_ = 0;
    return WithContext(name, Retry([&] { return TryToFetch(name); }));
  }

  absl::Status TryToFetch(const std::string& name) {
    ASSIGN_OR_RETURN(const RemoteFile file,
                     client_.Describe(listing_.commit, name));
    ASSIGN_OR_RETURN(const UniqueFd lock, Lock(file.etag));
    const std::string blob = cache_.BlobPath(file.etag);
    if (!PathExists(blob)) {
      const std::string partial = cache_.PartialPath(file.etag);
      const bool resumes = PathExists(partial);
      absl::Status status = Complete(file, partial);
      if (status.ok()) {
        status = CheckDigest(partial, file);
        // The fault may lie in what was there before, as after a power cut.
        if (absl::IsDataLoss(status) && resumes)
          status = absl::UnavailableError(status.message());
        if (!status.ok()) unlink(partial.c_str());
      }
      // What a server like that sent earlier is not worth resuming.
      if (absl::IsDataLoss(status)) unlink(partial.c_str());
      RETURN_IF_ERROR(status);
      RETURN_IF_ERROR(AsHubCacheFault(RenameDurably(partial, blob)));
    }
    return AsHubCacheFault(cache_.Link(listing_.commit, name, file.etag));
  }

  // Adds to the file at `path` what it lacks of `file`.
  absl::Status Complete(const RemoteFile& file, const std::string& path) {
    RETURN_IF_ERROR(AsHubCacheFault(CreateFolders(ParentFolder(path))));
    const absl::StatusOr<UniqueFd> opened =
        OpenFile(path, O_WRONLY | O_CREAT | O_APPEND);
    RETURN_IF_ERROR(AsHubCacheFault(opened.status()));
    const UniqueFd& fd = *opened;
    int64_t size = lseek(fd.get(), 0, SEEK_END);
    if (size < 0) return SystemError("measure", path);
    const auto write = [&](int64_t offset, std::string_view bytes) {
      if (offset != size && ftruncate(fd.get(), offset) != 0) {
        return SystemError("truncate", path);
      }
      RETURN_IF_ERROR(AsHubCacheFault(WriteAll(fd.get(), bytes, path)));
      size = offset + std::ssize(bytes);
      furthest_byte_ = std::max(furthest_byte_, size);
      if (options_.progress) options_.progress(file.name, size, file.size);
      return absl::OkStatus();
    };
    if (size > file.size) RETURN_IF_ERROR(write(0, ""));
    if (size < file.size) RETURN_IF_ERROR(client_.Read(file, size, write));
    return fsync(fd.get()) == 0 ? absl::OkStatus()
                                : AsHubCacheFault(SystemError("sync", path));
  }

  const RepoName& repo_;
  const HubCache& cache_;
  const HubOptions& options_;
  HubClient client_;
  RepoListing listing_;
  int64_t furthest_byte_ = 0;  // Of the file being fetched.
};

}  // namespace

absl::StatusOr<std::string> DownloadModel(const std::string& repo,
                                          const HubOptions& options) {
  ASSIGN_OR_RETURN(const RepoName name, RepoName::Parse(repo));
  ASSIGN_OR_RETURN(const HubSettings settings, HubSettings::FromEnvironment());
  const HubCache cache(settings.cache_folder, name);
  if (settings.offline) {
    if (auto folder = FindSnapshot(cache, options.weights)) return *folder;
    return NotCached(name, repo, settings);
  }
  absl::StatusOr<std::string> folder =
      Download(name, cache, settings.http, options).Run();
  RETURN_IF_ERROR(WithContext("Cannot download " + repo, folder.status()));
  return folder;
}

std::string PinnedName(const std::string& repo, const std::string& snapshot) {
  return repo.substr(0, repo.find('@')) + "@" + FileName(snapshot);
}

absl::StatusOr<RepoListing> ListDataset(const std::string& repo,
                                        const HubOptions& options) {
  ASSIGN_OR_RETURN(const RepoName name,
                   RepoName::Parse(repo, /*is_dataset=*/true));
  ASSIGN_OR_RETURN(const HubSettings settings, HubSettings::FromEnvironment());
  const HubCache cache(settings.cache_folder, name);
  if (settings.offline) {
    if (auto listing = KeptListing(cache)) return *listing;
    return NotCached(name, repo, settings);
  }
  absl::StatusOr<RepoListing> listing =
      Download(name, cache, settings.http, options).ListFiles();
  RETURN_IF_ERROR(WithContext("Cannot download " + repo, listing.status()));
  return listing;
}

absl::StatusOr<std::string> DownloadDatasetFile(const std::string& snapshot,
                                                const std::string& name,
                                                const HubOptions& options) {
  ASSIGN_OR_RETURN(const RepoName repo,
                   RepoName::Parse(snapshot, /*is_dataset=*/true));
  if (!IsCommitHash(repo.revision) || !StaysInFolder(name))
    return InvalidArgument("{} has no file {}.", snapshot, name);
  ASSIGN_OR_RETURN(const HubSettings settings, HubSettings::FromEnvironment());
  const HubCache cache(settings.cache_folder, repo);
  if (settings.offline &&
      !PathExists(JoinPath(cache.SnapshotFolder(repo.revision), name)))
    return NotCached(repo, snapshot, settings);
  absl::StatusOr<std::string> path =
      Download(repo, cache, settings.http, options).FetchPinned(name);
  RETURN_IF_ERROR(WithContext("Cannot download " + snapshot, path.status()));
  return path;
}

}  // namespace lockstep
