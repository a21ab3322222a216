#pragma once

#include <set>

#include "store/blob_store.h"
#include "store/s3_client.h"

namespace lockstep {

// The objects under a prefix. A blob's version is its ETag.
class S3Store : public BlobStore {
 public:
  // What lies directly in a folder, by name.
  struct Listing {
    std::map<std::string, BlobInfo> files;
    std::set<std::string> folders;
  };

  explicit S3Store(S3Address root) : root_(std::move(root)) {}

  absl::StatusOr<std::optional<BlobInfo>> Stat(const std::string& key) override;
  absl::StatusOr<std::vector<BlobInfo>> List(
      const std::string& folder) override;
  absl::Status Read(const BlobInfo& blob, Range bytes,
                    const Sink& sink) override;
  absl::StatusOr<std::unique_ptr<BlobWriter>> Create(
      const std::string& key) override;
  absl::StatusOr<std::string> WriteIf(const std::string& key,
                                      std::string_view bytes,
                                      const std::string& version) override;
  absl::Status Remove(const std::string& key) override;
  absl::Status RemoveFolder(const std::string& folder) override;

  absl::StatusOr<Listing> ListOneLevel(const std::string& folder) const;
  absl::StatusOr<bool> HoldsAnything(const std::string& folder) const;

  const S3Address& root() const { return root_; }

 private:
  // Gives whether to go on.
  using PageVisitor = std::function<bool(const std::string& xml)>;

  absl::StatusOr<S3Address> AddressOf(const std::string& key) const;
  // What the keys of the objects in it start with.
  std::string PrefixOf(const std::string& folder) const;
  absl::Status ListPages(const std::string& folder,
                         std::map<std::string, std::string> query,
                         const PageVisitor& visit) const;
  std::vector<BlobInfo> BlobsIn(const std::string& xml) const;

  S3Address root_;
};

}  // namespace lockstep
