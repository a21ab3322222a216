#pragma once

#include <memory>

#include "base/buckets.h"
#include "store/s3_store.h"

namespace lockstep {

// This machine's copy of one version of an object. It is filled block by block
// as it is read, so reading a header costs one block, and all processes share
// it, so each block is downloaded once.
class CachedBlob : public ObjectReader {
 public:
  // Makes room for the whole object. Errors: with Blame::kNode, if it cannot.
  static absl::StatusOr<std::unique_ptr<CachedBlob>> Open(const S3Store& store,
                                                          const BlobInfo& blob);

  CachedBlob(S3Store store, BlobInfo blob, std::string path, UniqueFd data,
             UniqueFd blocks);

  int64_t size() const override { return blob_.size; }
  absl::Status Scan(
      Range bytes, const std::function<void(std::string_view)>& visit) override;

  // Completes the copy, which stays while the descriptor is open. Call nothing
  // after this.
  absl::StatusOr<UniqueFd> TakeWhole();

 private:
  bool Has(int64_t block) const;
  absl::Status Require(int64_t block);
  absl::Status Fetch(int64_t block);

  S3Store store_;
  const BlobInfo blob_;
  const std::string path_;
  UniqueFd data_;          // A sparse file of the object's size.
  const UniqueFd blocks_;  // A byte for each block, set once that is on disk.
};

}  // namespace lockstep
