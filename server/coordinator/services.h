// The coordinator's gRPC services: thin adapters over a Coordinator that they
// borrow.
#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>

#include "server/coordinator/coordinator.h"

namespace lockstep {

std::unique_ptr<grpc::Service> CreateJobService(Coordinator& coordinator);
std::unique_ptr<grpc::Service> CreateClusterService(Coordinator& coordinator);

}  // namespace lockstep
