#include "tests/harness/request_log.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

namespace lockstep::harness {

void RequestLog::Flush(Traffic& traffic) {
  constexpr int kSectorBytes = 32;
  std::map<std::pair<const void*, int>, int> visits;
  for (Access& access : accesses_) {
    access.visit = visits[{access.site, access.lane}]++;
  }
  std::erase_if(accesses_, [](const Access& a) { return a.bytes == 0; });
  std::sort(accesses_.begin(), accesses_.end(),
            [](const Access& a, const Access& b) {
              return std::tie(a.site, a.visit, a.address) <
                     std::tie(b.site, b.visit, b.address);
            });
  const Access* previous = nullptr;
  for (const Access& access : accesses_) {
    Accesses& total = access.store ? traffic.stores : traffic.loads;
    const bool first = previous == nullptr || previous->site != access.site ||
                       previous->visit != access.visit;
    if (first) ++total.requests;
    total.bytes += access.bytes;
    if (access.bytes == 16) total.vector_bytes += access.bytes;
    if (first || previous->address != access.address) {
      total.distinct_bytes += access.bytes;
    }
    // An aligned access never straddles two sectors.
    if (first ||
        previous->address / kSectorBytes != access.address / kSectorBytes) {
      ++total.sectors;
    }
    previous = &access;
  }
  accesses_.clear();
}

}  // namespace lockstep::harness
