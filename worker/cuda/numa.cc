#include "worker/cuda/numa.h"

#include <sched.h>

#include <cstdio>
#include <sstream>

#include "base/file.h"

namespace lockstep {

absl::Status BindToNumaNode(int node, const std::string& sysfs) {
  ASSIGN_OR_RETURN(const std::string list,
                   ReadFile(fmt::format("{}/devices/system/node/node{}/cpulist",
                                        sysfs, node),
                            1 << 16));
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0)
    return SystemError("read", "this process's cores");
  cpu_set_t near;
  CPU_ZERO(&near);
  // Such as "0-15,32-47".
  std::istringstream ranges(list);
  for (std::string range; std::getline(ranges, range, ',');) {
    int first = 0;
    int last = 0;
    const int numbers = std::sscanf(range.c_str(), "%d-%d", &first, &last);
    if (numbers < 1) continue;
    for (int core = first;
         core <= (numbers == 2 ? last : first) && core < CPU_SETSIZE; ++core) {
      if (CPU_ISSET(core, &allowed)) CPU_SET(core, &near);
    }
  }
  if (CPU_COUNT(&near) > 0 && sched_setaffinity(0, sizeof(near), &near) != 0)
    return SystemError("set", "this process's cores");
  return absl::OkStatus();
}

}  // namespace lockstep
