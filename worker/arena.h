#pragma once

#include <map>
#include <string>
#include <vector>

#include "config/memory_plan.h"
#include "kernels/device.h"

namespace lockstep {

// All of a worker's device memory: one zeroed block, cut as the plan says.
class Arena {
 public:
  static absl::StatusOr<Arena> Allocate(Device& device,
                                        const std::vector<PlannedBuffer>& plan);

  // Absent if the plan has no such buffer.
  Tensor operator[](const std::string& name) const;

 private:
  Memory memory_;
  std::map<std::string, Tensor> buffers_;
};

}  // namespace lockstep
