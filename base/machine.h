// Facts about the machine that this process runs on.
#pragma once

#include <cstdint>
#include <string>

namespace lockstep {

// The cores in this process's affinity mask, capped by its cgroup's CPU quota.
int UsableCores();

// Capped by its cgroup's limit.
int64_t PhysicalMemoryBytes();

std::string HostName();

// The folder of the running executable.
std::string ExecutableFolder();

}  // namespace lockstep
