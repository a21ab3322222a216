#include "cli/job_selection.h"

#include <map>

#include "base/text.h"

namespace lockstep::cli {

bool IsSweepId(const std::string& id) { return id.starts_with("sweep-"); }

absl::StatusOr<std::vector<v1::Job>> JobsOfSweep(const Client& api,
                                                 const std::string& id) {
  v1::ListJobsRequest request;
  request.set_sweep(RepairUtf8(id));
  ASSIGN_OR_RETURN(const v1::ListJobsResponse listed, api.ListJobs(request));
  if (listed.jobs().empty()) {
    return Error(absl::StatusCode::kNotFound,
                 "There is no sweep \"{}\". `lockstep status` of one of its "
                 "jobs shows a sweep's id.",
                 Excerpt(id));
  }
  return std::vector<v1::Job>(listed.jobs().begin(), listed.jobs().end());
}

absl::StatusOr<std::vector<SelectedJob>> SelectJobs(
    const Client& api, const std::vector<std::string>& ids) {
  std::vector<SelectedJob> selected;
  std::map<std::string, size_t> places;
  for (const std::string& id : ids) {
    std::vector<v1::Job> jobs;
    if (IsSweepId(id)) {
      ASSIGN_OR_RETURN(jobs, JobsOfSweep(api, id));
    } else {
      ASSIGN_OR_RETURN(jobs.emplace_back(), api.GetJob(id));
    }
    for (v1::Job& job : jobs) {
      const auto [place, is_new] = places.emplace(job.id(), selected.size());
      if (is_new) selected.push_back({std::move(job)});
      if (!IsSweepId(id)) selected[place->second].is_named = true;
    }
  }
  return selected;
}

}  // namespace lockstep::cli
