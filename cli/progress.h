// Following a job to its end, for `run`, `watch` and `wait`.
#pragma once

#include <string>

#include "cli/client.h"

namespace lockstep::cli {

// Shows the job's progress on standard error, and then a summary. With `json`
// each event also goes to standard output. Returns the job as it ended.
absl::StatusOr<v1::Job> FollowJob(const Client& client, const std::string& id,
                                  int64_t after_cursor, bool json);

// OK if the job succeeded, CANCELLED if it was stopped, and otherwise its
// cause.
absl::Status StatusOfEnded(const v1::Job& job);

}  // namespace lockstep::cli
