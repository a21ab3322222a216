#include "cli/transfer/upload.h"

#include "base/file_stamp.h"
#include "base/input_file.h"
#include "base/sha256.h"
#include "base/text.h"
#include "base/units.h"
#include "cli/terminal.h"
#include "cli/transfer/local_files.h"
#include "cli/transfer/transfer_progress.h"
#include "proto/transfer.h"

namespace lockstep::cli {
namespace {

std::string NameWithin(const std::string& top, const std::string& path) {
  return path.substr(top == "/" ? 1 : top.size() + 1);
}

// The files for one path of a job.
class FolderUpload {
 public:
  explicit FolderUpload(const std::string& path)
      : path_(path), top_(TopFolderOf(path)), name_(NameWithin(top_, path)) {}

  // The path's place in the coordinator's folder, as Uploads has it.
  absl::StatusOr<std::string> Run(const Client& api,
                                  const std::set<std::string>& files) {
    RETURN_IF_ERROR(List(files));
    const Stopwatch uploading;
    const absl::StatusOr<std::string> id = api.UploadFolder(
        request_, std::bind_front(&FolderUpload::SendMissing, this));
    RETURN_IF_ERROR(WithContext(path_, id.status()));
    PrintRemark(sent_bytes_ == 0
                    ? fmt::format("The coordinator already has {}.", path_)
                    : fmt::format("Uploaded {} of {} in {}.",
                                  FormatBytes(sent_bytes_), path_,
                                  FormatSeconds(uploading.Seconds())));
    return name_.empty() ? *id : JoinPath(*id, name_);
  }

 private:
  absl::Status List(const std::set<std::string>& files) {
    for (const std::string& path : files) {
      if (RepairUtf8(path) != path)
        return InvalidArgument("The name {} is not UTF-8. Rename it.",
                               RepairUtf8(path));
      v1::File& file = *request_.add_files();
      file.set_name(NameWithin(top_, path));
      file.set_size(FileStamp::Of(path).value_or(FileStamp()).size);
      file.set_sha256(Sha256().Add(path).Finish());  // Until it has been read.
      total_bytes_ += file.size();
    }
    RETURN_IF_ERROR(WithContext(path_, CheckFileList(request_.files())));
    TransferProgress progress("Reading " + name_, total_bytes_);
    for (v1::File& file : *request_.mutable_files()) {
      ASSIGN_OR_RETURN(const InputFile input,
                       InputFile::Open(JoinPath(top_, file.name())));
      Sha256 digest;
      RETURN_IF_ERROR(input.Scan(input.whole(), [&](std::string_view piece) {
        digest.Add(piece);
        progress.Add(std::ssize(piece));
      }));
      file.set_size(input.size());
      file.set_sha256(digest.Finish());
    }
    return absl::OkStatus();
  }

  absl::Status SendMissing(const v1::CreateFolderResponse& answer,
                           const Client::SendPiece& send) {
    std::map<std::string, int64_t> missing(answer.missing().begin(),
                                           answer.missing().end());
    std::vector<std::pair<const v1::File*, int64_t>> wanted;
    int64_t left = 0;
    for (const v1::File& file : request_.files()) {
      const auto entry = missing.extract(file.sha256());
      if (!entry) continue;
      const int64_t offset =
          std::clamp<int64_t>(entry.mapped(), 0, file.size());
      wanted.emplace_back(&file, offset);
      left += file.size() - offset;
    }
    TransferProgress progress("Uploading " + name_, total_bytes_,
                              total_bytes_ - left);
    v1::UploadFilesRequest message;
    v1::FilePiece& piece = *message.mutable_piece();
    for (auto [file, offset] : wanted) {
      ASSIGN_OR_RETURN(const InputFile input,
                       InputFile::Open(JoinPath(top_, file->name())));
      if (input.size() != file->size())
        return FailedPrecondition("{} changed meanwhile. Upload it again.",
                                  input.path());
      piece.set_sha256(file->sha256());
      do {
        const int64_t size = std::min(kFilePieceBytes, file->size() - offset);
        piece.set_offset(offset);
        piece.mutable_data()->resize(size);
        RETURN_IF_ERROR(
            input.Read({offset, offset + size}, piece.mutable_data()->data()));
        if (!send(message)) return absl::OkStatus();  // The call says why.
        offset += size;
        sent_bytes_ += size;
        progress.Add(size);
      } while (offset < file->size());
    }
    return absl::OkStatus();
  }

  const std::string path_;
  const std::string top_;
  const std::string name_;
  v1::CreateFolderRequest request_;
  int64_t total_bytes_ = 0;
  int64_t sent_bytes_ = 0;
};

}  // namespace

absl::StatusOr<v1::Uploads> UploadLocalFiles(const Client& api,
                                             const std::vector<JobFile>& jobs) {
  ASSIGN_OR_RETURN(const auto by_path, FindLocalFiles(jobs));
  v1::Uploads uploads;
  for (const auto& [path, files] : by_path) {
    ASSIGN_OR_RETURN((*uploads.mutable_paths())[path],
                     FolderUpload(path).Run(api, files));
  }
  return uploads;
}

}  // namespace lockstep::cli
