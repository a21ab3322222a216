#include "base/machine.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>

#include "base/arithmetic.h"

namespace lockstep {

int UsableCores() {
  cpu_set_t mask;
  int64_t cores = sched_getaffinity(0, sizeof(mask), &mask) == 0
                      ? CPU_COUNT(&mask)
                      : sysconf(_SC_NPROCESSORS_ONLN);
  // "QUOTA PERIOD" in a limited container; otherwise "max PERIOD", or absent.
  std::ifstream limit("/sys/fs/cgroup/cpu.max");
  int64_t quota = 0;
  int64_t period = 0;
  if (limit >> quota >> period && period > 0) {
    cores = std::min(cores, CeilDiv(quota, period));
  }
  return std::max(1, static_cast<int>(cores));
}

int64_t PhysicalMemoryBytes() {
  const int64_t installed = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  std::ifstream file("/sys/fs/cgroup/memory.max");
  int64_t limit = 0;
  return file >> limit ? std::min(installed, limit) : installed;
}

int64_t AvailableMemoryBytes() {
  // The number after `key` in a file of such pairs, or 0.
  const auto lookup = [](const char* path, std::string_view key) {
    std::ifstream file(path);
    int64_t value = 0;
    for (std::string word; file >> word;) {
      if (word == key && file >> value) break;
    }
    return value;
  };
  return std::min(
      1024 * lookup("/proc/meminfo", "MemAvailable:"),
      PhysicalMemoryBytes() - lookup("/sys/fs/cgroup/memory.stat", "anon"));
}

void RaiseOpenFileLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

std::string LoopbackIdentity() {
  // Not through ReadFile, which a job's allowed paths confine.
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code ignored;
  return boot +
         std::filesystem::read_symlink("/proc/self/ns/net", ignored).string();
}

std::string HostName() {
  std::array<char, 256> name{};
  return gethostname(name.data(), name.size() - 1) == 0 ? name.data()
                                                        : "localhost";
}

std::string ExecutableFolder() {
  std::error_code error;
  return std::filesystem::read_symlink("/proc/self/exe", error).parent_path();
}

}  // namespace lockstep
