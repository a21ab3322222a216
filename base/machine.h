// Facts about the machine that this process runs on.
#pragma once

#include <cstdint>
#include <string>

namespace lockstep {

// The cores in this process's affinity mask, capped by its cgroup's CPU quota.
int UsableCores();

// Capped by its cgroup's limit.
int64_t PhysicalMemoryBytes();

// What could be taken now without swapping, within that limit.
int64_t AvailableMemoryBytes();

// Many systems allow only 1,024 open files and sockets unless asked for more.
void RaiseOpenFileLimit();

std::string HostName();

// The same for two processes only if they share a loopback interface.
std::string LoopbackIdentity();

// The folder of the running executable.
std::string ExecutableFolder();

}  // namespace lockstep
