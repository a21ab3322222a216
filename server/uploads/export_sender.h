#pragma once

#include <functional>
#include <string>

#include "proto/transfer.h"

namespace lockstep {

// Sends the export in `folder`, or only its adapter, as DownloadModel describes
// it. The checksums are those that the export was written with, so the receiver
// also notices damage in storage. `send` is false once the receiver has gone.
absl::Status SendExport(
    const std::string& folder, bool only_adapter,
    const google::protobuf::Map<std::string, int64_t>& received,
    const std::function<bool(const v1::DownloadModelResponse&)>& send);

}  // namespace lockstep
