// TensorBoard's event files: TFRecords of its Event messages.
#pragma once

#include <string>

#include "lockstep/v1/job.pb.h"
#include "worker/storage/metrics/append_log.h"

namespace lockstep {

// Starts this attempt's file in `folder`. Earlier attempts' files lose their
// steps after `resumed_step`, and a TensorBoard that has already read those is
// told to forget them.
absl::StatusOr<AppendLog> OpenEventFile(const std::string& folder, int attempt,
                                        int resumed_step,
                                        const Buckets::Guard& guard);

// The record that holds a step's scalars.
std::string EventRecordOf(const v1::StepMetrics& metrics);
// For a validation that came after its step's record.
std::string ValidationRecordOf(const v1::StepMetrics& metrics);

}  // namespace lockstep
