// reference-gaps.bin in a DPO job's output folder. docs/output.md has its
// format.
#pragma once

#include <string>

#include "base/status.h"
#include "data/batch.h"

namespace lockstep {

// Empty if the file is missing or damaged, since they can be computed again.
absl::StatusOr<ReferenceGaps> ReadGapFile(const std::string& output_dir);
absl::Status WriteGapFile(const std::string& output_dir,
                          const ReferenceGaps& gaps);

}  // namespace lockstep
