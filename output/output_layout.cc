#include "output/output_layout.h"

#include <algorithm>
#include <array>

#include "base/file.h"

namespace lockstep {

bool IsWrittenByJob(const std::string& path, const std::string& output_dir) {
  return std::ranges::any_of(
      std::array{kOutputRecordName, kSavedJobFolder, kCheckpointsFolder,
                 kExportsFolder, kModelLink, kBestLink, kAdapterLink,
                 kEventsFolder, kMetricsName, kKernelChoicesName,
                 kReferenceGapsName, kPolicyStepsFolder},
      [&](const char* name) {
        return IsAtOrUnder(path, JoinPath(output_dir, name));
      });
}

}  // namespace lockstep
