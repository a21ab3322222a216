// The coordinator's gRPC services: thin adapters over a Coordinator that they
// borrow.
#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>

#include "server/coordinator/storage_api.h"

namespace lockstep {

// Without `tokens`, every caller is a nameless admin.
std::unique_ptr<grpc::Service> CreateJobService(
    Coordinator& coordinator, StorageApi& storage,
    std::shared_ptr<Authenticator> tokens);
std::unique_ptr<grpc::Service> CreateClusterService(
    Coordinator& coordinator, std::shared_ptr<Authenticator> tokens);

}  // namespace lockstep
