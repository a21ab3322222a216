#pragma once

#include <set>
#include <string>

#include "data/job_data.h"
#include "lockstep/internal/worker_task.pb.h"
#include "worker/coordinator_link.h"
#include "worker/storage/hugging_face/export_files.h"
#include "worker/storage/hugging_face/starting_weights.h"

namespace lockstep {

// All that a job reads, opened and checked before anything is written.
struct JobInputs {
  // For exports and the saved job, which must still lead to the starting model.
  v1::ResolvedJob recorded_job;
  TextSettings text;
  StartingWeights weights;
  HfWeights teacher;  // Empty unless the job has one.
  JobData data;
  JobLength length;
  ExportFiles export_files;  // Rank 0 alone has them.
  bool began_with_other_reading = false;
};

// Downloads the model and tokenizes the data where that has not been done.
// If the task has `sizing`, its spec is replaced with the one that the ranks
// agree on. `link` gets progress for the job's owner. Only a node's first rank
// reads token shards through. From here on the process is confined to the
// task's allowed paths, and to its caches.
// Errors: CANCELLED if a stop signal arrives meanwhile.
absl::StatusOr<JobInputs> OpenJobInputs(internal::TrainTask& task,
                                        CoordinatorLink& link);

// The positions in the job's first micro-batch; empty if no sequence of the job
// holds more than one document.
absl::StatusOr<std::vector<int32_t>> SamplePackedPositions(
    const v1::ResolvedJob& job, const JobInputs& inputs);

// The sequences in each global batch that is still to come.
std::set<int64_t> TrainingBatchSizes(const JobInputs& inputs);
std::set<int64_t> ValidationBatchSizes(const JobInputs& inputs);

}  // namespace lockstep
