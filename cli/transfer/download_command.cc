#include <filesystem>
#include <map>

#include "base/durable_file.h"
#include "base/incoming_file.h"
#include "base/staged_folder.h"
#include "base/text.h"
#include "base/units.h"
#include "cli/api_output.h"
#include "cli/transfer/transfer_progress.h"
#include "proto/transfer.h"

namespace lockstep::cli {
namespace {

// Files wait under their SHA-256 until all have come and been checked.
class FolderDownload {
 public:
  FolderDownload(StagedFolder& folder, v1::DownloadModelRequest& request)
      : folder_(folder), received_(*request.mutable_received()) {}

  int64_t total_bytes() const { return total_bytes_; }

  // A call that is made again starts with the list again.
  absl::Status Take(v1::DownloadModelResponse& message) {
    if (!message.has_piece()) return Start(message.files());
    v1::FilePiece& piece = *message.mutable_piece();
    const auto listed = by_sha256_.find(piece.sha256());
    const int64_t bytes = std::ssize(piece.data());
    if (listed == by_sha256_.end() ||
        piece.offset() != received_[piece.sha256()] ||
        piece.offset() + bytes > listed->second->size())
      return DataLoss("The coordinator sent a piece out of turn. Try again.");
    if (open_ != piece.sha256()) {
      ASSIGN_OR_RETURN(file_, IncomingFile::Open(WaitingPath(piece.sha256())));
      open_ = piece.sha256();
    }
    RETURN_IF_ERROR(file_->Append(*piece.mutable_data()));
    received_[open_] += bytes;
    progress_->Add(bytes);
    if (file_->size() < listed->second->size()) return absl::OkStatus();
    ASSIGN_OR_RETURN(digests_[open_], file_->Finish());
    open_.clear();
    file_.reset();
    return absl::OkStatus();
  }

  absl::Status Finish() {
    progress_.reset();
    RETURN_IF_ERROR(AsFailure(CheckFileList(files_)));
    std::map<std::string, std::string> placed;  // By SHA-256.
    for (const v1::File& file : files_) {
      const std::string& sha256 = file.sha256();
      if (sha256 != (file.size() == 0 ? Sha256().Finish() : digests_[sha256]))
        return DataLoss(
            "{} does not have the checksum that it was exported with. Submit "
            "the job again, which only repeats a damaged export.",
            OneLine(file.name()));
      const std::string path = JoinPath(folder_.path(), file.name());
      RETURN_IF_ERROR(CreateFolders(ParentFolder(path)));
      const auto [first, is_first] = placed.emplace(sha256, path);
      RETURN_IF_ERROR(file.size() == 0 ? WriteFileDurably(path, "")
                      : is_first ? RenameDurably(WaitingPath(sha256), path)
                                 : Copy(first->second, path));
    }
    return folder_.Commit();
  }

 private:
  static absl::Status Copy(const std::string& from, const std::string& to) {
    ASSIGN_OR_RETURN(const InputFile source, InputFile::Open(from));
    ASSIGN_OR_RETURN(DurableFile copy, DurableFile::Create(to));
    absl::Status written;
    RETURN_IF_ERROR(source.Scan(source.whole(), [&](std::string_view piece) {
      if (written.ok()) written = copy.Append(piece);
    }));
    return written.ok() ? copy.Commit() : written;
  }

  absl::Status Start(const FileList& files) {
    RETURN_IF_ERROR(WithContext("The coordinator's list of files is wrong",
                                AsFailure(CheckFileList(files))));
    files_ = files;
    by_sha256_.clear();
    total_bytes_ = 0;
    int64_t done_bytes = 0;
    for (const v1::File& file : files_) {
      if (!by_sha256_.emplace(file.sha256(), &file).second) continue;
      total_bytes_ += file.size();
      done_bytes += received_[file.sha256()];
    }
    std::error_code error;
    const auto available = static_cast<int64_t>(
        std::filesystem::space(folder_.scratch(), error).available);
    if (!error && total_bytes_ - done_bytes > available)
      return FailedPrecondition(
          "The download takes {}, but {} has {} free. Choose another --to.",
          FormatBytes(total_bytes_), ParentFolder(folder_.scratch()),
          FormatBytes(available));
    progress_.emplace("Downloading", total_bytes_, done_bytes);
    return absl::OkStatus();
  }

  std::string WaitingPath(const std::string& sha256) const {
    return JoinPath(folder_.scratch(), sha256);
  }

  StagedFolder& folder_;
  google::protobuf::Map<std::string, int64_t>& received_;
  FileList files_;
  std::map<std::string, const v1::File*> by_sha256_;
  std::map<std::string, std::string> digests_;  // Of what came, by the listed.
  int64_t total_bytes_ = 0;
  std::string open_;
  std::unique_ptr<IncomingFile> file_;
  std::optional<TransferProgress> progress_;
};

}  // namespace

absl::Status Download(const ClientArguments& client,
                      const DownloadArguments& arguments) {
  if (arguments.to.empty() || arguments.to.find("://") != std::string::npos)
    return InvalidArgument("--to must name a folder on this machine.");
  BlockStopSignals();
  ASSIGN_OR_RETURN(const auto folder, StagedFolder::Create(arguments.to));
  ASSIGN_OR_RETURN(const Client api, Connect(client));
  v1::DownloadModelRequest request;
  request.set_id(RepairUtf8(client.id));
  request.set_adapter(arguments.adapter);
  request.set_best(arguments.best);
  request.set_step(arguments.step);
  if (arguments.step > 0)
    PrintRemark("Waiting for the coordinator to export that step.");
  const Stopwatch downloading;
  FolderDownload download(*folder, request);
  RETURN_IF_ERROR(api.DownloadModel(
      request, std::bind_front(&FolderDownload::Take, &download)));
  RETURN_IF_ERROR(download.Finish());
  PrintRemark(fmt::format("Downloaded {} to {} in {}.",
                          FormatBytes(download.total_bytes()), arguments.to,
                          FormatSeconds(downloading.Seconds())));
  return absl::OkStatus();
}

}  // namespace lockstep::cli
