// The one place where a command chooses between this machine's GPUs and its
// CPU.
#pragma once

#include <string>
#include <vector>

#include "config/job_file.h"
#include "fit/hardware.h"
#include "server/agent/gpus.h"

namespace lockstep::cli {

// For --device "auto", "cpu" or "cuda". No usable GPU means the CPU, which
// "auto" takes only where there is no GPU that should have worked.
absl::StatusOr<GpuInventory> GpusFor(const std::string& device);

// The same for a job's resources.device.
absl::StatusOr<GpuInventory> GpusFor(const JobFile& file);

// As many as one job can use.
int MostOfOneModel(const std::vector<v1::Gpu>& gpus);

// A job's GPUs. One that does not say how many workers it wants is given all
// that it can use.
// Errors: INVALID_ARGUMENT, at the key's line, if this machine has too few.
absl::StatusOr<GpuInventory> ChooseGpus(JobFile& file);

// What a job would run on here. Unlike `run`, it takes more workers than this
// machine has GPUs.
absl::StatusOr<Hardware> LocalHardware(JobFile& file);

}  // namespace lockstep::cli
