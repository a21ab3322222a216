// What a job puts at the top of its output folder.
#pragma once

#include <string>

namespace lockstep {

// Each is also listed in IsWrittenByJob.
inline constexpr const char* kOutputRecordName = "lockstep-output.json";
inline constexpr const char* kSavedJobFolder = "lockstep-job";
inline constexpr const char* kCheckpointsFolder = "checkpoints";
inline constexpr const char* kExportsFolder = "models";
inline constexpr const char* kModelLink = "model";
inline constexpr const char* kBestLink = "best";
inline constexpr const char* kAdapterLink = "adapter";
inline constexpr const char* kEventsFolder = "tensorboard";
inline constexpr const char* kMetricsName = "metrics.jsonl";
inline constexpr const char* kKernelChoicesName = "kernel-choices.txt";
inline constexpr const char* kReferenceGapsName = "reference-gaps.bin";
inline constexpr const char* kPolicyStepsFolder = "policy-steps";

// Whether `path` is at or under one of them. The rest of the folder may hold
// data, or the folders of other jobs.
bool IsWrittenByJob(const std::string& path, const std::string& output_dir);

}  // namespace lockstep
