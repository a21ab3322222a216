#pragma once

#include <functional>
#include <mutex>

#include "server/coordinator/storage_api.h"

namespace lockstep {

// DownloadModel, as lockstep.v1.JobService describes it.
// Ownership: borrows both.
// Threading: any thread may call DownloadModel.
class DownloadApi {
 public:
  struct Call {
    // False once the caller has gone.
    std::function<bool(const v1::DownloadModelResponse&)> send;
    std::function<bool()> cancelled;
  };

  DownloadApi(Coordinator& coordinator, StorageApi& storage)
      : coordinator_(coordinator), storage_(storage) {}

  absl::Status DownloadModel(const Caller& caller,
                             const v1::DownloadModelRequest& request,
                             const Call& call);

 private:
  absl::Status Export(const internal::ExportTask& task, const Call& call);

  Coordinator& coordinator_;
  StorageApi& storage_;
  // One at a time, since each takes a model's room on disk and some cores.
  std::mutex exporting_;
};

}  // namespace lockstep
