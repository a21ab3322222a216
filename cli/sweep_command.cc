#include "base/text.h"
#include "base/units.h"
#include "cli/api_output.h"
#include "config/sweep.h"

namespace lockstep::cli {

absl::Status Sweep(const ClientArguments& client, const JobArguments& job,
                   const SubmitArguments& arguments,
                   const std::vector<std::string>& axes) {
  ASSIGN_OR_RETURN(const std::vector<JobFile> files,
                   ExpandSweep(job.file, job.overrides, axes));
  ASSIGN_OR_RETURN(const Client api, Connect(client));
  v1::CreateJobRequest request;
  request.set_after(RepairUtf8(arguments.after));
  const auto create = [&](size_t i) {
    if (!arguments.request_id.empty())
      request.set_request_id(
          fmt::format("{}/{}", RepairUtf8(arguments.request_id), i));
    return api.CreateJob(files[i], request);
  };
  // All are checked before any is queued. A folder may be in use by the same
  // job of an earlier try, which only its request id can tell.
  request.set_validate_only(true);
  for (size_t i = 0; i < files.size(); ++i) {
    const absl::Status valid = create(i).status();
    if (arguments.validate_only || arguments.request_id.empty() ||
        absl::IsInvalidArgument(valid))
      RETURN_IF_ERROR(WithContext(files[i].spec().name(), valid));
  }
  if (arguments.validate_only) {
    PrintRemark(fmt::format("The sweep has {}, all valid. None was queued.",
                            Plural(std::ssize(files), "job")));
    return absl::OkStatus();
  }
  request.set_validate_only(false);
  v1::ListJobsResponse queued;
  for (size_t i = 0; i < files.size(); ++i) {
    ASSIGN_OR_RETURN(*queued.add_jobs(), create(i));
    const v1::Job& created = queued.jobs(static_cast<int>(i));
    PrintRemark(fmt::format("{} is {}.", created.id(), created.name()));
    for (const std::string& notice : created.notices()) PrintRemark(notice);
    if (!client.json) PrintResult(created.id() + "\n");
  }
  return client.json ? PrintJson(queued) : absl::OkStatus();
}

}  // namespace lockstep::cli
