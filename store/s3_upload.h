#pragma once

#include <memory>

#include "store/s3_client.h"

namespace lockstep {

// Sends a large object in parts, several at a time, while more is appended.
std::unique_ptr<BlobWriter> StartS3Upload(const S3Address& object);

// Those of all objects whose keys start with `prefix`'s.
absl::Status AbortS3Uploads(const S3Address& prefix);

}  // namespace lockstep
