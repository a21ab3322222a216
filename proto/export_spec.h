#pragma once

#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

// Otherwise its exports hold only the adapter, and it has no `model`.
inline bool ExportsMergedModel(const v1::JobSpec& spec) {
  return !spec.export_().has_merged() || spec.export_().merged();
}

}  // namespace lockstep
