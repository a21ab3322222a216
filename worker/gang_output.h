#pragma once

#include <optional>
#include <string>

#include "worker/coordinator_link.h"
#include "worker/job_inputs.h"
#include "worker/storage/output_folder.h"

namespace lockstep {

// A rank's part in its attempt's hold on the output folder.
struct GangOutput {
  std::optional<OutputFolder> folder;  // Rank 0 alone has it.
  AttemptClaim claim;
  std::string checkpoint;  // The one to resume from, or "".
  // Only if that is its parent's: the sequences that count as taken.
  std::optional<int64_t> branch_sequences;
};

// Keeps a running parent from pruning the checkpoint that a new branch starts
// from, while the descriptor is open. Other jobs and ranks get none.
UniqueFd HoldBranchPoint(const internal::TrainTask& task);

// Every rank calls this. Rank 0 claims the folder and picks the checkpoint. It
// returns once each node has shown that it reads and writes the same folder,
// and sees the same data and starting weights.
absl::StatusOr<GangOutput> OpenGangOutput(const internal::TrainTask& task,
                                          const JobInputs& inputs,
                                          CoordinatorLink& link);

}  // namespace lockstep
