// A device's kernels against the FP64 reference.
#pragma once

#include <functional>

#include "kernels/selftest/workbench.h"
#include "worker/backend.h"

namespace lockstep {

// `lockstep selftest`: the cases whose name holds `only`, with a line on
// standard output for each. It goes on past a failure with a new back end,
// since an error may stick.
absl::Status RunSelfTest(
    const std::string& only,
    const std::function<absl::StatusOr<std::unique_ptr<Backend>>()>& open);

// Each op that the job cannot do without, at the model's widths but on few
// tokens. The error names the op.
absl::Status CheckKernelsOf(const v1::ResolvedJob& job, Device& device);

// The matmuls' epilogues, which a job can do without.
absl::Status CheckEpiloguesOf(const v1::ResolvedJob& job, Device& device);

// For the rest of `tuning.fusion`, which it can also do without.
std::vector<Scenario> FusedScenariosOf(const v1::ResolvedJob& job);

// The part of CheckKernelsOf that tests attention: with heads of one size, or
// by default of each.
std::vector<Scenario> AttentionScenariosOf(const v1::ResolvedJob& job,
                                           int64_t only_head_size = 0);

}  // namespace lockstep
