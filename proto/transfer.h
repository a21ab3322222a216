// What both ends of an upload or a download must agree on.
#pragma once

#include <string>

#include "base/status.h"
#include "lockstep/v1/job_service.pb.h"

namespace lockstep {

inline constexpr int64_t kFilePieceBytes = 1 << 20;
inline constexpr int kMaxFolderFiles = 20'000;

using FileList = google::protobuf::RepeatedPtrField<v1::File>;

// Refuses a list that no folder could be, above all one with a name that leads
// out of it.
absl::Status CheckFileList(const FileList& files);

}  // namespace lockstep
