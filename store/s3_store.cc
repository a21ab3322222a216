#include "store/s3_store.h"

#include <curl/curl.h>

#include <algorithm>
#include <cstdlib>

#include "store/s3_upload.h"

namespace lockstep {
namespace {

// Stores differ in where they put the quotes.
std::string VersionOfEtag(std::string etag) {
  std::erase(etag, '"');
  return etag;
}

std::string IfMatch(const std::string& version) {
  return fmt::format("If-Match: \"{}\"", version);
}

}  // namespace

absl::StatusOr<S3Address> S3Store::AddressOf(const std::string& key) const {
  RETURN_IF_ERROR(CheckBlobKey(key));
  return root_.Child(key);
}

std::string S3Store::PrefixOf(const std::string& folder) const {
  const std::string key = root_.Child(folder).key;
  return key.empty() ? "" : key + "/";
}

absl::StatusOr<std::optional<BlobInfo>> S3Store::Stat(const std::string& key) {
  ASSIGN_OR_RETURN(const S3Address object, AddressOf(key));
  ASSIGN_OR_RETURN(
      const S3Response response,
      SendToS3({.method = "HEAD", .object = object, .action = "read"}));
  if (response.code == 404) return std::nullopt;
  RETURN_IF_ERROR(response.failure);
  // Some stores answer for a folder too.
  if (response.Header("etag").empty() ||
      response.Header("content-type") == "httpd/unix-directory")
    return std::nullopt;
  return BlobInfo{.key = key,
                  .size = std::atoll(response.Header("content-length").c_str()),
                  .version = VersionOfEtag(response.Header("etag")),
                  .modified = absl::FromTimeT(curl_getdate(
                      response.Header("last-modified").c_str(), nullptr))};
}

absl::Status S3Store::ListPages(const std::string& folder,
                                std::map<std::string, std::string> query,
                                const PageVisitor& visit) const {
  if (!folder.empty()) RETURN_IF_ERROR(CheckBlobKey(folder));
  const S3Address address = root_.Child(folder);
  query.insert({{"list-type", "2"}, {"prefix", PrefixOf(folder)}});
  while (true) {
    ASSIGN_OR_RETURN(
        const S3Response response,
        SendToS3({.object = address, .action = "list", .query = query}));
    RETURN_IF_ERROR(response.failure);
    auto page = XmlRecords(response.body, "");
    if (page.empty() || !page[0].contains("IsTruncated")) {
      return FailedPrecondition(
          "Cannot list {}: the answer is not an S3 listing. Check "
          "AWS_ENDPOINT_URL.",
          address.Path());
    }
    if (!visit(response.body) || page[0]["IsTruncated"] != "true")
      return absl::OkStatus();
    const std::string& next = page[0]["NextContinuationToken"];
    if (next.empty() ||
        std::exchange(query["continuation-token"], next) == next) {
      return FailedPrecondition(
          "Cannot list {}: the store gave no way to its next page. Use one "
          "that supports ListObjectsV2.",
          address.Path());
    }
  }
}

std::vector<BlobInfo> S3Store::BlobsIn(const std::string& xml) const {
  const std::string prefix = PrefixOf("");
  std::vector<BlobInfo> blobs;
  for (auto& object : XmlRecords(xml, "Contents")) {
    if (!object["Key"].starts_with(prefix)) continue;
    BlobInfo blob{.key = object["Key"].substr(prefix.size()),
                  .size = std::atoll(object["Size"].c_str()),
                  .version = VersionOfEtag(object["ETag"])};
    absl::ParseTime(absl::RFC3339_full, object["LastModified"], &blob.modified,
                    nullptr);
    // Consoles mark folders with keys that end in a slash.
    if (CheckBlobKey(blob.key).ok()) blobs.push_back(std::move(blob));
  }
  return blobs;
}

absl::StatusOr<std::vector<BlobInfo>> S3Store::List(const std::string& folder) {
  std::vector<BlobInfo> blobs;
  RETURN_IF_ERROR(ListPages(folder, {}, [&](const std::string& xml) {
    for (BlobInfo& blob : BlobsIn(xml)) blobs.push_back(std::move(blob));
    return true;
  }));
  std::ranges::sort(blobs, {}, &BlobInfo::key);
  return blobs;
}

absl::StatusOr<S3Store::Listing> S3Store::ListOneLevel(
    const std::string& folder) const {
  Listing listing;
  const size_t prefix_bytes = PrefixOf(folder).size();
  const auto add = [&](const std::string& xml) {
    for (const BlobInfo& blob : BlobsIn(xml))
      listing.files[blob.key.substr(blob.key.rfind('/') + 1)] = blob;
    for (auto& common : XmlRecords(xml, "CommonPrefixes")) {
      const std::string& key = common["Prefix"];
      if (key.size() <= prefix_bytes) continue;
      std::string name =
          key.substr(prefix_bytes, key.size() - prefix_bytes - 1);
      if (CheckBlobKey(name).ok()) listing.folders.insert(std::move(name));
    }
    return true;
  };
  RETURN_IF_ERROR(ListPages(folder, {{"delimiter", "/"}}, add));
  return listing;
}

absl::StatusOr<bool> S3Store::HoldsAnything(const std::string& folder) const {
  bool found = false;
  RETURN_IF_ERROR(
      ListPages(folder, {{"max-keys", "8"}}, [&](const std::string& xml) {
        found = !BlobsIn(xml).empty();
        return !found;
      }));
  return found;
}

absl::Status S3Store::Read(const BlobInfo& blob, Range bytes,
                           const Sink& sink) {
  ASSIGN_OR_RETURN(const S3Address object, AddressOf(blob.key));
  bytes = Intersection(bytes, {0, blob.size});
  if (bytes.size() == 0) return absl::OkStatus();
  ASSIGN_OR_RETURN(const S3Response response,
                   SendToS3({.object = object,
                             .action = "read",
                             .headers = {IfMatch(blob.version)},
                             .bytes = bytes,
                             .sink = sink}));
  if (response.code == 404 || response.code == 412 || response.code == 416)
    return BlobChanged(object.Path());
  return response.failure;
}

absl::StatusOr<std::unique_ptr<BlobWriter>> S3Store::Create(
    const std::string& key) {
  ASSIGN_OR_RETURN(const S3Address object, AddressOf(key));
  return StartS3Upload(object);
}

absl::StatusOr<std::string> S3Store::WriteIf(const std::string& key,
                                             std::string_view bytes,
                                             const std::string& version) {
  ASSIGN_OR_RETURN(const S3Address object, AddressOf(key));
  ASSIGN_OR_RETURN(const S3Response response,
                   SendToS3({.method = "PUT",
                             .object = object,
                             .action = "write",
                             .headers = {version.empty() ? "If-None-Match: *"
                                                         : IfMatch(version)},
                             .body = bytes}));
  if (response.succeeded()) return VersionOfEtag(response.Header("etag"));
  if (response.code != 412 && response.error_code != "NoSuchKey")
    return response.failure;
  if (!response.was_retried) return BlobChanged(object.Path());
  // The winner may be our own try whose answer was lost.
  ASSIGN_OR_RETURN(const std::optional<BlobInfo> now, Stat(key));
  if (!now || now->size != std::ssize(bytes)) return BlobChanged(object.Path());
  RETURN_IF_ERROR(Read(*now, {0, now->size}, [&](std::string_view piece) {
    if (!bytes.starts_with(piece)) return BlobChanged(object.Path());
    bytes.remove_prefix(piece.size());
    return absl::OkStatus();
  }));
  return now->version;
}

absl::Status S3Store::Remove(const std::string& key) {
  ASSIGN_OR_RETURN(const S3Address object, AddressOf(key));
  ASSIGN_OR_RETURN(
      const S3Response response,
      SendToS3({.method = "DELETE", .object = object, .action = "remove"}));
  return response.code == 404 ? absl::OkStatus() : response.failure;
}

absl::Status S3Store::RemoveFolder(const std::string& folder) {
  ASSIGN_OR_RETURN(const std::vector<BlobInfo> blobs, List(folder));
  for (const BlobInfo& blob : blobs) RETURN_IF_ERROR(Remove(blob.key));
  // Listing uploads is a right of its own, which a user may lack.
  const absl::Status aborted = AbortS3Uploads({root_.bucket, PrefixOf(folder)});
  return absl::IsUnavailable(aborted) ? aborted : absl::OkStatus();
}

}  // namespace lockstep
