#pragma once

#include <memory>
#include <string>

#include "base/network.h"

namespace lockstep {

// A coordinator that serves its API until it is destroyed.
class CoordinatorServer {
 public:
  // Port 0 takes any free port.
  static absl::StatusOr<std::unique_ptr<CoordinatorServer>> Start(
      const HostPort& listen);
  virtual ~CoordinatorServer() = default;

  virtual const HostPort& address() const = 0;
};

}  // namespace lockstep
