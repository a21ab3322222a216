#pragma once

#include "store/s3_client.h"

namespace lockstep {

// Lets base/file.h and its neighbours use s3:// paths. Call it before any
// thread starts. Nothing is read or sent until such a path is used.
void EnableBuckets(S3Patience patience = {});

}  // namespace lockstep
