// Locks in a bucket, which cannot tell when their holder dies. A lease is a
// small object that a thread rewrites every few seconds. It only turns a second
// user away: conditional writes keep the data safe if it is ever lost.
#pragma once

#include "base/file.h"
#include "store/s3_store.h"

namespace lockstep {

// If there is one at `key`, waits to see whether it is still renewed. Closing
// the descriptor releases it. Errors: ALREADY_EXISTS.
absl::StatusOr<UniqueFd> TakeLease(S3Store store, const std::string& key,
                                   const std::string& holder);

// By its age alone, with room for clocks that differ.
bool MayBeRenewed(const BlobInfo& lease);

// For a process that is about to end. It waits a few seconds at most.
void ReleaseAllLeases();

}  // namespace lockstep
