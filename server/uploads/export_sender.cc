#include "server/uploads/export_sender.h"

#include <map>
#include <set>

#include "absl/strings/str_split.h"
#include "base/sha256.h"
#include "base/text.h"
#include "output/exports.h"
#include "output/saved_job.h"
#include "store/blob_store.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxProvenanceBytes = 16 << 20;

// SHA-256s by name.
absl::StatusOr<std::map<std::string, std::string>> ReadExportSums(
    BlobStore& store) {
  ASSIGN_OR_RETURN(const std::string text,
                   store.ReadAll(kExportedSumsPath, kMaxProvenanceBytes));
  ASSIGN_OR_RETURN(const std::string job,
                   store.ReadAll(kExportedJobPath, kMaxProvenanceBytes));
  std::map<std::string, std::string> sums = {
      {kExportedSumsPath, Sha256().Add(text).Finish()},
      {kExportedJobPath, Sha256().Add(job).Finish()}};
  for (const auto line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> entry =
        absl::StrSplit(line, absl::MaxSplits("  ", 1));
    sums[entry.second] = entry.first;
  }
  return sums;
}

absl::Status SendBlob(
    BlobStore& store, const BlobInfo& blob, const std::string& sha256,
    int64_t offset,
    const std::function<bool(const v1::DownloadModelResponse&)>& send) {
  v1::DownloadModelResponse message;
  v1::FilePiece& piece = *message.mutable_piece();
  piece.set_sha256(sha256);
  piece.set_offset(offset);
  std::string& data = *piece.mutable_data();
  return store.Read(blob, {offset, blob.size}, [&](std::string_view bytes) {
    while (!bytes.empty()) {
      const std::string_view part =
          bytes.substr(0, kFilePieceBytes - data.size());
      bytes.remove_prefix(part.size());
      data += part;
      const int64_t end = piece.offset() + std::ssize(data);
      if (std::ssize(data) < kFilePieceBytes && end < blob.size) continue;
      if (!send(message)) return absl::CancelledError("The caller has gone.");
      piece.set_offset(end);
      data.clear();
    }
    return absl::OkStatus();
  });
}

}  // namespace

absl::Status SendExport(
    const std::string& folder, bool only_adapter,
    const google::protobuf::Map<std::string, int64_t>& received,
    const std::function<bool(const v1::DownloadModelResponse&)>& send) {
  ASSIGN_OR_RETURN(const auto store, BlobStore::Open(folder));
  ASSIGN_OR_RETURN(const auto sums, ReadExportSums(*store));
  const std::string prefix =
      only_adapter ? fmt::format("{}/", kExportedAdapterPath) : "";
  v1::DownloadModelResponse first;
  std::vector<BlobInfo> blobs;
  for (const auto& [name, sha256] : sums) {
    if (!name.starts_with(prefix)) continue;
    const absl::StatusOr<std::optional<BlobInfo>> blob = store->Stat(name);
    RETURN_IF_ERROR(blob.status());
    if (!blob->has_value() || !IsSha256(sha256))
      return DataLoss(
          "{} has lost {}. Submit the job again, which only repeats the "
          "export.",
          folder, Excerpt(name, 100));
    blobs.push_back(**blob);
    v1::File& file = *first.add_files();
    file.set_name(RepairUtf8(name.substr(prefix.size())));
    file.set_size(blobs.back().size);
    file.set_sha256(sha256);
  }
  if (!send(first)) return absl::CancelledError("The caller has gone.");
  std::set<std::string> sent;
  for (int i = 0; i < first.files_size(); ++i) {
    const std::string& sha256 = first.files(i).sha256();
    const int64_t offset = received.contains(sha256) ? received.at(sha256) : 0;
    if (offset < 0) return InvalidArgument("received must be 0 or more.");
    if (offset < blobs[i].size && sent.insert(sha256).second)
      RETURN_IF_ERROR(SendBlob(*store, blobs[i], sha256, offset, send));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
