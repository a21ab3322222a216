#include "server/coordinator/job_admission.h"

#include "base/file.h"
#include "config/output_record.h"
#include "data/first_records.h"

namespace lockstep {

absl::StatusOr<Resolution> AdmitJob(const v1::JobSpec& spec,
                                    const AllowedPaths& allowed,
                                    bool check_first_records,
                                    const std::function<bool()>& cancelled) {
  ASSIGN_OR_RETURN(Resolution resolution,
                   ResolveJob(spec, ResolveFor::kTraining, allowed, cancelled));
  if (!check_first_records) return resolution;
  std::vector<std::string> folders = allowed.folders();
  // A snapshot's files are links to its repository's blobs.
  if (!folders.empty() && !resolution.job.hub_snapshot().empty())
    folders.push_back(ParentFolder(ParentFolder(resolution.model_dir)));
  // Errors quote what was read, and a link in a tokenizer's folder can lead
  // anywhere.
  const ScopedFileConfinement confinement{AllowedPaths(folders)};
  RETURN_IF_ERROR(CheckFirstRecords(resolution.job, resolution.model_dir,
                                    BegunByFirstRelease(spec.output_dir())));
  return resolution;
}

}  // namespace lockstep
