#pragma once

#include <string_view>

#include "base/status.h"

namespace lockstep {

// A blob appears whole on Commit. One that is dropped before leaves nothing.
// Threading: one thread at a time.
class BlobWriter {
 public:
  virtual ~BlobWriter() = default;

  virtual absl::Status Append(std::string_view bytes) = 0;
  // Replaces any blob of that key, durably.
  virtual absl::Status Commit() = 0;
};

}  // namespace lockstep
