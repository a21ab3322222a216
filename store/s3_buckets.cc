#include "store/s3_buckets.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/buckets.h"
#include "base/checksum.h"
#include "base/secrets.h"
#include "store/blob_cache.h"
#include "store/lease.h"
#include "store/s3_upload.h"

namespace lockstep {
namespace {

// The link NAME is the object NAME.link, which holds a path from its folder
// downwards. Each name that can be one costs a request, so only an output
// folder's links can.
constexpr const char* kLinkSuffix = ".link";
constexpr std::array kLinkNames = {"adapter", "best", "model"};
constexpr const char* kHoldInfix = ".hold-";

bool MayBeLink(const std::string& key) {
  return std::ranges::count(kLinkNames, FileName(key)) > 0;
}

std::string ParentKey(const std::string& key) {
  const size_t slash = key.rfind('/');
  return slash == std::string::npos ? "" : key.substr(0, slash);
}

// This thread's, by folder. Null outside ScopedBucketReads::kReuseListings.
std::map<std::string, S3Store::Listing>* ReusedListings() {
  thread_local std::map<std::string, S3Store::Listing> listings;
  thread_local int64_t scope = 0;
  const int64_t now =
      ScopedBucketReads::Active(ScopedBucketReads::kReuseListings);
  if (std::exchange(scope, now) != now) listings.clear();
  return now == 0 ? nullptr : &listings;
}

// A key, with the store of its whole bucket.
struct BucketKey {
  // It follows the links in `path`, and the one at its end if asked.
  static absl::StatusOr<BucketKey> Of(const std::string& path,
                                      bool follows_last = true) {
    ASSIGN_OR_RETURN(const S3Address address, S3Address::Of(path));
    BucketKey place{S3Store({address.bucket, ""}), ""};
    const std::vector<std::string> names =
        absl::StrSplit(address.key, '/', absl::SkipEmpty());
    for (const std::string& name : names) {
      const std::string folder = place.key.empty() ? "" : place.key + "/";
      place.key = folder + name;
      if (&name == &names.back() && !follows_last) break;
      const absl::StatusOr<std::string> target = place.LinkTarget();
      // A user's rights may begin below this folder.
      if (absl::IsPermissionDenied(target.status())) continue;
      RETURN_IF_ERROR(target.status());
      if (!target->empty()) place.key = folder + *target;
    }
    return place;
  }

  std::string Path() const { return store.root().Child(key).Path(); }

  const S3Store::Listing* ListingOfParent() const {
    const auto* listings = ReusedListings();
    if (listings == nullptr || key.empty()) return nullptr;
    const auto found = listings->find(ParentFolder(Path()));
    return found == listings->end() ? nullptr : &found->second;
  }

  absl::StatusOr<std::optional<BlobInfo>> Stat() {
    if (key.empty()) return std::nullopt;
    const S3Store::Listing* listing = ListingOfParent();
    if (listing == nullptr) return store.Stat(key);
    const auto found = listing->files.find(FileName(key));
    if (found == listing->files.end()) return std::nullopt;
    return found->second;
  }

  absl::StatusOr<BlobInfo> Find() {
    ASSIGN_OR_RETURN(const std::optional<BlobInfo> blob, Stat());
    if (blob) return *blob;
    errno = ENOENT;
    return SystemError("open", Path());
  }

  absl::StatusOr<std::string> LinkTarget() {
    constexpr int64_t kMaxTargetBytes = 1024;
    if (!MayBeLink(key)) return "";
    BucketKey link{store, key + kLinkSuffix};
    ASSIGN_OR_RETURN(const std::optional<BlobInfo> blob, link.Stat());
    if (!blob) return "";
    ASSIGN_OR_RETURN(const std::string text,
                     store.ReadAll(link.key, kMaxTargetBytes));
    std::string target(absl::StripTrailingAsciiWhitespace(text));
    RETURN_IF_ERROR(WithContext(link.Path(), CheckBlobKey(target)));
    return target;
  }

  S3Store store;
  std::string key;
};

class UncachedBlob : public ObjectReader {
 public:
  UncachedBlob(S3Store store, BlobInfo blob)
      : store_(std::move(store)), blob_(std::move(blob)) {}

  int64_t size() const override { return blob_.size; }

  absl::Status Scan(
      Range bytes,
      const std::function<void(std::string_view)>& visit) override {
    return store_.Read(blob_, bytes, [&](std::string_view piece) {
      visit(piece);
      return absl::OkStatus();
    });
  }

 private:
  S3Store store_;
  const BlobInfo blob_;
};

std::unique_ptr<ObjectReader> ReaderOf(const S3Store& store,
                                       const BlobInfo& blob) {
  // Less than this costs no more than the request that checks its version.
  constexpr int64_t kLeastCachedBytes = 4 << 10;
  if (blob.size >= kLeastCachedBytes &&
      ScopedBucketReads::Active(ScopedBucketReads::kUncached) == 0) {
    if (auto cached = CachedBlob::Open(store, blob); cached.ok())
      return *std::move(cached);
  }
  return std::make_unique<UncachedBlob>(store, blob);
}

class S3Buckets : public Buckets {
 public:
  absl::StatusOr<std::optional<FileStamp>> Stamp(
      const std::string& path) override {
    ASSIGN_OR_RETURN(BucketKey place, BucketKey::Of(path));
    ASSIGN_OR_RETURN(const std::optional<BlobInfo> blob, place.Stat());
    if (!blob) return std::nullopt;
    // Only a listing gives fractions of a second.
    return FileStamp{
        .id = {UINT64_MAX, Checksum().Add(place.Path()).Value()},
        .size = blob->size,
        .modified_ns = absl::ToUnixNanos(
            absl::FromUnixSeconds(absl::ToUnixSeconds(blob->modified))),
        .changed_ns =
            static_cast<int64_t>(Checksum().Add(blob->version).Value())};
  }

  absl::StatusOr<bool> IsFolder(const std::string& path) override {
    ASSIGN_OR_RETURN(const BucketKey place, BucketKey::Of(path));
    if (const S3Store::Listing* listing = place.ListingOfParent())
      return listing->folders.contains(FileName(place.key));
    ASSIGN_OR_RETURN(const bool holds, place.store.HoldsAnything(place.key));
    return holds || place.key.empty();
  }

  absl::StatusOr<std::vector<std::string>> List(
      const std::string& folder) override {
    ASSIGN_OR_RETURN(const BucketKey place, BucketKey::Of(folder));
    ASSIGN_OR_RETURN(S3Store::Listing listing,
                     place.store.ListOneLevel(place.key));
    std::set<std::string> names = listing.folders;
    for (const auto& [name, blob] : listing.files) {
      const std::string stem = name.substr(0, name.rfind('.'));
      names.insert(MayBeLink(stem) && name == stem + kLinkSuffix ? stem : name);
    }
    if (auto* listings = ReusedListings())
      (*listings)[place.Path()] = std::move(listing);
    return std::vector(names.begin(), names.end());
  }

  absl::StatusOr<std::string> FollowLinks(const std::string& path) override {
    ASSIGN_OR_RETURN(const BucketKey place, BucketKey::Of(path));
    return place.Path();
  }

  absl::StatusOr<std::string> ReadLink(const std::string& path) override {
    ASSIGN_OR_RETURN(BucketKey place, BucketKey::Of(path, false));
    return place.LinkTarget();
  }

  absl::StatusOr<std::string> Read(const std::string& path,
                                   int64_t max_bytes) override {
    // A running job replaces some of its files every few seconds.
    constexpr int kMostTries = 5;
    ASSIGN_OR_RETURN(BucketKey place, BucketKey::Of(path));
    for (int tries = 1;; ++tries) {
      ASSIGN_OR_RETURN(const BlobInfo blob, place.Find());
      std::string bytes;
      absl::Status status =
          ReaderOf(place.store, blob)
              ->Scan({0, std::min(blob.size, max_bytes)},
                     [&](std::string_view piece) { bytes += piece; });
      if (status.ok()) return bytes;
      if (!absl::IsAborted(status) || tries == kMostTries) return status;
    }
  }

  absl::StatusOr<std::unique_ptr<ObjectReader>> Open(
      const std::string& path) override {
    ASSIGN_OR_RETURN(BucketKey place, BucketKey::Of(path));
    ASSIGN_OR_RETURN(const BlobInfo blob, place.Find());
    return ReaderOf(place.store, blob);
  }

  absl::StatusOr<UniqueFd> Download(const std::string& path) override {
    ASSIGN_OR_RETURN(BucketKey place, BucketKey::Of(path));
    ASSIGN_OR_RETURN(const BlobInfo blob, place.Find());
    ASSIGN_OR_RETURN(const auto cached, CachedBlob::Open(place.store, blob));
    return cached->TakeWhole();
  }

  absl::StatusOr<std::unique_ptr<BlobWriter>> Create(
      const std::string& path) override {
    ASSIGN_OR_RETURN(BucketKey place, BucketKey::Of(path));
    return place.store.Create(place.key);
  }

  absl::Status WriteNew(const std::string& path,
                        std::string_view bytes) override {
    ASSIGN_OR_RETURN(BucketKey place, BucketKey::Of(path));
    const auto written = place.store.WriteIf(place.key, bytes, "");
    if (!absl::IsAborted(written.status())) return written.status();
    return Error(absl::StatusCode::kAlreadyExists,
                 "Cannot create {}: it exists.", path);
  }

  absl::Status WriteGuarded(const std::string& path, std::string_view bytes,
                            const Guard& guard) override {
    constexpr int kMostTries = 5;
    ASSIGN_OR_RETURN(BucketKey place, BucketKey::Of(path));
    for (int tries = 1;; ++tries) {
      ASSIGN_OR_RETURN(const auto before, place.store.Stat(place.key));
      RETURN_IF_ERROR(guard());
      const auto written =
          place.store.WriteIf(place.key, bytes, before ? before->version : "");
      if (!absl::IsAborted(written.status()) || tries == kMostTries)
        return written.status();
    }
  }

  absl::Status WriteLink(const std::string& link, const std::string& target,
                         const Guard& guard) override {
    if (!MayBeLink(link))
      return InvalidArgument("{} cannot be a link in a bucket.", link);
    return WriteGuarded(link + kLinkSuffix, target + "\n", guard);
  }

  absl::Status RemoveRecursively(const std::string& path) override {
    ASSIGN_OR_RETURN(BucketKey place, BucketKey::Of(path, false));
    RETURN_IF_ERROR(CheckBlobKey(place.key));
    if (MayBeLink(place.key))
      RETURN_IF_ERROR(place.store.Remove(place.key + kLinkSuffix));
    ASSIGN_OR_RETURN(const auto file, place.store.Stat(place.key));
    return file ? place.store.Remove(place.key)
                : place.store.RemoveFolder(place.key);
  }

  absl::Status AbortUploads(const std::string& prefix) override {
    ASSIGN_OR_RETURN(const S3Address address, S3Address::Of(prefix));
    return AbortS3Uploads(address);
  }

  absl::StatusOr<UniqueFd> Lock(const std::string& path,
                                const std::string& holder) override {
    ASSIGN_OR_RETURN(const BucketKey place, BucketKey::Of(path));
    return TakeLease(place.store, place.key, holder);
  }

  absl::StatusOr<UniqueFd> Hold(const std::string& path) override {
    ASSIGN_OR_RETURN(BucketKey place, BucketKey::Of(path));
    absl::StatusOr<UniqueFd> lease =
        TakeLease(place.store, place.key + kHoldInfix + RandomHex(8), "reader");
    RETURN_IF_ERROR(place.Find().status());
    // One who may only read does so without a hold.
    if (absl::IsPermissionDenied(lease.status())) return UniqueFd();
    return lease;
  }

  absl::StatusOr<bool> IsHeld(const std::string& path) override {
    ASSIGN_OR_RETURN(const BucketKey place, BucketKey::Of(path));
    ASSIGN_OR_RETURN(const S3Store::Listing listing,
                     place.store.ListOneLevel(ParentKey(place.key)));
    return std::ranges::any_of(listing.files, [&](const auto& file) {
      return file.second.key.starts_with(place.key + kHoldInfix) &&
             MayBeRenewed(file.second);
    });
  }
};

}  // namespace

void EnableBuckets(S3Patience patience) {
  static auto* const kBuckets = new S3Buckets;
  SetS3Patience(std::move(patience));
  Buckets::Install(kBuckets);
}

}  // namespace lockstep
