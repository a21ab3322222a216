// `wait` and `cancel`, for one job or many.
#include <algorithm>
#include <limits>

#include "base/units.h"
#include "cli/api_output.h"
#include "cli/job_selection.h"
#include "cli/progress.h"
#include "config/spec_fields.h"

namespace lockstep::cli {
namespace {

// Then the command prints a job, and not a list.
bool NamesOneJob(const std::vector<std::string>& ids) {
  return ids.size() == 1 && !IsSweepId(ids[0]);
}

absl::StatusOr<v1::Job> AwaitEnd(const Client& api, const std::string& id) {
  // No event is after that cursor, so only the end is sent.
  return api.WatchJob(id, std::numeric_limits<int64_t>::max(),
                      [](const v1::JobEvent&) {});
}

void RemarkOn(const v1::Job& job) {
  PrintRemark(fmt::format("{} ({}): {}{}{}", job.id(), job.name(),
                          SpellEnum(job.state()),
                          job.message().empty() ? "" : ". ", job.message()));
}

// As ListJobs would have them, however each was last fetched.
absl::Status PrintSelection(const std::vector<SelectedJob>& selection) {
  v1::ListJobsResponse list;
  for (const SelectedJob& selected : selection) {
    v1::Job& job = *list.add_jobs() = selected.job;
    job.clear_spec();
    job.clear_shape();
    job.clear_notices();
  }
  return PrintJson(list);
}

}  // namespace

absl::Status Wait(const ClientArguments& client,
                  const std::vector<std::string>& ids) {
  ASSIGN_OR_RETURN(const Client api, Connect(client));
  if (NamesOneJob(ids)) {
    ASSIGN_OR_RETURN(const v1::Job job, AwaitEnd(api, ids[0]));
    if (client.json) RETURN_IF_ERROR(PrintJson(job));
    return StatusOfEnded(job);
  }
  ASSIGN_OR_RETURN(std::vector<SelectedJob> selection, SelectJobs(api, ids));
  int unsuccessful = 0;
  for (SelectedJob& selected : selection) {
    v1::Job& job = selected.job;
    if (!job.has_end_time()) {
      absl::StatusOr<v1::Job> ended = AwaitEnd(api, job.id());
      // The others are still worth waiting for.
      if (absl::IsNotFound(ended.status())) {
        PrintRemark(job.id() + " was deleted, so how it ended is not known.");
        ++unsuccessful;
        continue;
      }
      ASSIGN_OR_RETURN(job, std::move(ended));
    }
    if (job.state() == v1::Job::SUCCEEDED) continue;
    RemarkOn(job);
    ++unsuccessful;
  }
  if (client.json) RETURN_IF_ERROR(PrintSelection(selection));
  if (unsuccessful == 0) return absl::OkStatus();
  return Error(absl::StatusCode::kAborted, "{} of {} did not succeed.",
               unsuccessful, Plural(std::ssize(selection), "job"));
}

absl::Status Cancel(const ClientArguments& client,
                    const std::vector<std::string>& ids) {
  ASSIGN_OR_RETURN(const Client api, Connect(client));
  if (NamesOneJob(ids)) {
    ASSIGN_OR_RETURN(const v1::Job job, api.CancelJob(ids[0]));
    PrintRemark(job.message());
    return client.json ? PrintJson(job) : absl::OkStatus();
  }
  ASSIGN_OR_RETURN(std::vector<SelectedJob> selection, SelectJobs(api, ids));
  // Those that wait go first, or they would start on the others' devices.
  std::vector<SelectedJob*> order;
  order.reserve(selection.size());
  for (SelectedJob& selected : selection) order.push_back(&selected);
  std::ranges::stable_partition(order, [](const SelectedJob* selected) {
    return selected->job.state() == v1::Job::QUEUED;
  });
  int refused = 0;
  for (SelectedJob* selected : order) {
    absl::StatusOr<v1::Job> job = api.CancelJob(selected->job.id());
    if (job.ok()) {
      selected->job = *std::move(job);
      RemarkOn(selected->job);
    } else if (absl::IsUnavailable(job.status())) {
      return job.status();
    } else if (selected->is_named ||
               !absl::IsFailedPrecondition(job.status())) {
      // Some of a sweep may well have ended.
      PrintError(job.status());
      ++refused;
    }
  }
  if (client.json) RETURN_IF_ERROR(PrintSelection(selection));
  if (refused == 0) return absl::OkStatus();
  return FailedPrecondition("{} of {} could not be cancelled.", refused,
                            Plural(std::ssize(selection), "job"));
}

}  // namespace lockstep::cli
