#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/allowed_paths.h"
#include "base/status.h"
#include "config/job_file.h"

namespace lockstep {

inline constexpr int kMaxWorkers = 4096;

struct Resolution {
  v1::ResolvedJob job;
  std::string model_dir;             // On this machine; "" for a preset.
  std::string teacher_dir;           // The same; "" with no teacher.
  std::vector<std::string> notices;  // What the job asks for and will not get.
};

enum class ResolveFor { kTraining, kPlanning };

// Checks a job, fills in its defaults, and reads its model's config.json, from
// the Hub if need be. For training it also turns folders and globs into files.
// Weights and data are not opened. What depends on the data is ChooseSize's,
// and what depends on the hardware is FitJob's.
// Errors: INVALID_ARGUMENT, with a message that starts with the key at fault;
// FAILED_PRECONDITION if the Hub cannot be reached; PERMISSION_DENIED, before
// anything there is read, for a path that is not `allowed`. `cancelled` is
// asked while it waits for the Hub.
absl::StatusOr<Resolution> ResolveJob(
    const v1::JobSpec& spec, ResolveFor purpose,
    const AllowedPaths& allowed = {},
    const std::function<bool()>& cancelled = {});

// The same for a job whose model, tokenizer or parent may not exist yet. It
// checks the keys and finds the data.
absl::StatusOr<Resolution> ResolveWithoutModel(
    const v1::JobSpec& spec, const AllowedPaths& allowed,
    const std::function<bool()>& cancelled);

// ResolveJob, with the file and the line before an error.
absl::StatusOr<Resolution> ResolveJobFile(const JobFile& file,
                                          ResolveFor purpose);

int DefaultSequenceLength(const v1::ModelShape& shape);

}  // namespace lockstep
