#include "store/s3_upload.h"

#include <deque>
#include <future>

namespace lockstep {
namespace {

absl::StatusOr<S3Response> SendOrFail(S3Request request) {
  ASSIGN_OR_RETURN(S3Response response, SendToS3(std::move(request)));
  RETURN_IF_ERROR(response.failure);
  return response;
}

absl::Status AbortUpload(const S3Address& object, const std::string& id) {
  ASSIGN_OR_RETURN(const S3Response response,
                   SendToS3({.method = "DELETE",
                             .object = object,
                             .action = "abort the upload of",
                             .query = {{"uploadId", id}}}));
  return response.code == 404 ? absl::OkStatus() : response.failure;
}

class S3Upload : public BlobWriter {
 public:
  explicit S3Upload(S3Address object) : object_(std::move(object)) {}

  ~S3Upload() override {
    sending_.clear();
    if (!id_.empty()) AbortUpload(object_, id_).IgnoreError();
  }

  absl::Status Append(std::string_view bytes) override {
    while (status_.ok() && !bytes.empty()) {
      // Only now, so that the last part is never empty.
      if (part_.size() == PartBytes()) status_ = SendPart();
      const std::string_view piece =
          bytes.substr(0, PartBytes() - part_.size());
      part_ += piece;
      size_ += std::ssize(piece);
      bytes.remove_prefix(piece.size());
    }
    return status_;
  }

  absl::Status Commit() override {
    RETURN_IF_ERROR(status_);
    if (id_.empty()) {
      return SendOrFail({.method = "PUT",
                         .object = object_,
                         .action = "write",
                         .body = part_})
          .status();
    }
    RETURN_IF_ERROR(SendPart());
    while (!sending_.empty()) RETURN_IF_ERROR(AwaitPart());
    RETURN_IF_ERROR(Complete());
    id_.clear();
    return absl::OkStatus();
  }

 private:
  // An object has at most 10,000 parts, and some stores want them all equal.
  size_t PartBytes() const { return parts_ < 5000 ? 8 << 20 : 256 << 20; }

  absl::Status Begin() {
    ASSIGN_OR_RETURN(const S3Response response,
                     SendOrFail({.method = "POST",
                                 .object = object_,
                                 .action = "write",
                                 .query = {{"uploads", ""}}}));
    auto records = XmlRecords(response.body, "");
    if (!records.empty()) id_ = records[0]["UploadId"];
    if (!id_.empty()) return absl::OkStatus();
    return FailedPrecondition(
        "Cannot write {}: the store began no upload. Check AWS_ENDPOINT_URL.",
        object_.Path());
  }

  absl::Status SendPart() {
    constexpr size_t kMostInFlight = 4;
    if (id_.empty()) RETURN_IF_ERROR(Begin());
    if (sending_.size() == kMostInFlight) RETURN_IF_ERROR(AwaitPart());
    sending_.push_back(std::async(
        std::launch::async,
        [this, number = ++parts_,
         bytes = std::exchange(part_, {})]() -> absl::StatusOr<std::string> {
          ASSIGN_OR_RETURN(
              const S3Response response,
              SendOrFail({.method = "PUT",
                          .object = object_,
                          .action = "write",
                          .query = {{"partNumber", std::to_string(number)},
                                    {"uploadId", id_}},
                          .body = bytes}));
          return fmt::format(
              "<Part><PartNumber>{}</PartNumber><ETag>{}</ETag></Part>", number,
              response.Header("etag"));
        }));
    part_.reserve(PartBytes());
    return absl::OkStatus();
  }

  absl::Status AwaitPart() {
    const absl::StatusOr<std::string> entry = sending_.front().get();
    sending_.pop_front();
    part_list_ += entry.value_or("");
    return entry.status();
  }

  absl::Status Complete() {
    const std::string body =
        "<CompleteMultipartUpload>" + part_list_ + "</CompleteMultipartUpload>";
    ASSIGN_OR_RETURN(const S3Response response,
                     SendToS3({.method = "POST",
                               .object = object_,
                               .action = "write",
                               .query = {{"uploadId", id_}},
                               .body = body}));
    if (response.code != 404 || !response.was_retried) return response.failure;
    // The upload is gone if the try whose answer was lost completed it.
    ASSIGN_OR_RETURN(
        const S3Response found,
        SendToS3({.method = "HEAD", .object = object_, .action = "inspect"}));
    return found.succeeded() &&
                   found.Header("content-length") == std::to_string(size_)
               ? absl::OkStatus()
               : response.failure;
  }

  const S3Address object_;
  absl::Status status_;
  std::string id_;  // Of the multipart upload, while there is one.
  std::string part_;
  int parts_ = 0;
  int64_t size_ = 0;
  std::string part_list_;
  std::deque<std::future<absl::StatusOr<std::string>>> sending_;
};

}  // namespace

std::unique_ptr<BlobWriter> StartS3Upload(const S3Address& object) {
  return std::make_unique<S3Upload>(object);
}

absl::Status AbortS3Uploads(const S3Address& prefix) {
  S3Request request{.object = prefix,
                    .action = "list the uploads under",
                    .query = {{"prefix", prefix.key}, {"uploads", ""}}};
  while (true) {
    ASSIGN_OR_RETURN(const S3Response response, SendOrFail(request));
    for (auto& upload : XmlRecords(response.body, "Upload")) {
      if (!upload["Key"].starts_with(prefix.key)) continue;
      RETURN_IF_ERROR(
          AbortUpload({prefix.bucket, upload["Key"]}, upload["UploadId"]));
    }
    auto page = XmlRecords(response.body, "");
    if (page.empty() || page[0]["IsTruncated"] != "true" ||
        page[0]["NextUploadIdMarker"] == request.query["upload-id-marker"])
      return absl::OkStatus();
    request.query["key-marker"] = page[0]["NextKeyMarker"];
    request.query["upload-id-marker"] = page[0]["NextUploadIdMarker"];
  }
}

}  // namespace lockstep
