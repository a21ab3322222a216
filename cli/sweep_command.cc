#include "base/text.h"
#include "base/units.h"
#include "cli/api_output.h"
#include "cli/transfer/upload.h"
#include "config/sweep.h"

namespace lockstep::cli {

absl::Status Sweep(const ClientArguments& client, const JobArguments& job,
                   const SubmitArguments& arguments,
                   const std::vector<std::string>& axes) {
  ASSIGN_OR_RETURN(const std::vector<JobFile> files,
                   ExpandSweep(job.file, job.overrides, axes));
  ASSIGN_OR_RETURN(const Client api, Connect(client));
  v1::CreateSweepRequest request;
  request.set_request_id(RepairUtf8(arguments.request_id));
  request.set_validate_only(arguments.validate_only);
  request.set_after(RepairUtf8(arguments.after));
  if (arguments.upload) {
    ASSIGN_OR_RETURN(*request.mutable_uploads(), UploadLocalFiles(api, files));
  }
  ASSIGN_OR_RETURN(v1::Sweep sweep, api.CreateSweep(files, request));
  if (arguments.validate_only) {
    PrintRemark(fmt::format("The sweep has {}, all valid. None was queued.",
                            Plural(std::ssize(files), "job")));
    return absl::OkStatus();
  }
  for (v1::Job& queued : *sweep.mutable_jobs()) {
    PrintRemark(fmt::format("{} is {}.", queued.id(), queued.name()));
    for (const std::string& notice : queued.notices()) PrintRemark(notice);
    if (client.json) {
      // With its spec. The job is queued even if this fails.
      queued = api.GetJob(queued.id()).value_or(queued);
    } else {
      PrintResult(queued.id() + "\n");
    }
  }
  if (!sweep.id().empty()) {
    PrintRemark(fmt::format(
        "The sweep is {}, which `wait`, `cancel` and `compare` take.",
        sweep.id()));
  }
  return client.json ? PrintJson(sweep) : absl::OkStatus();
}

}  // namespace lockstep::cli
