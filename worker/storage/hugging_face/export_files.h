#pragma once

#include <map>
#include <string>
#include <vector>

#include "data/job_data.h"

namespace lockstep {

// The tokenizer, chat templates and generation config of an export. They are
// read when the job starts, since their folders may be gone when it ends.
struct ExportFiles {
  static absl::StatusOr<ExportFiles> Read(const JobData& data,
                                          const TextSettings& text);

  std::map<std::string, std::string> contents;  // By their paths in the export.
  std::vector<internal::StoredFile> sources;  // The files that they came from.
};

}  // namespace lockstep
