// Regroups one warp's accesses, which its lanes make one after another, into
// the requests that hardware would see: the lanes' n-th visits to a call site
// since the warp last converged.
#pragma once

#include <cstdint>
#include <vector>

#include "tests/harness/harness.h"

namespace lockstep::harness {

class RequestLog {
 public:
  struct Access {
    const void* site;
    int lane;
    uintptr_t address;
    int bytes;  // 0 for a lane that takes part but reads nothing.
    bool store;
    int visit = 0;
  };

  void Add(const Access& access) { accesses_.push_back(access); }

  // Adds the logged requests to `traffic`, and forgets them.
  void Flush(Traffic& traffic);

 private:
  std::vector<Access> accesses_;
};

}  // namespace lockstep::harness
