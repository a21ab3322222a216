// The jobs that a command line names, by their own ids or their sweep's.
#pragma once

#include <string>
#include <vector>

#include "cli/client.h"

namespace lockstep::cli {

bool IsSweepId(const std::string& id);

// Oldest first, as ListJobs gives them. NOT_FOUND if there are none.
absl::StatusOr<std::vector<v1::Job>> JobsOfSweep(const Client& api,
                                                 const std::string& id);

struct SelectedJob {
  v1::Job job;
  bool is_named = false;  // By its own id, and not only by its sweep's.
};

// Each job once, in the order given. An unknown id fails the whole selection.
absl::StatusOr<std::vector<SelectedJob>> SelectJobs(
    const Client& api, const std::vector<std::string>& ids);

}  // namespace lockstep::cli
