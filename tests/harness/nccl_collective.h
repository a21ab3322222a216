// One collective as work on a stream. Every rank sends its whole input to every
// other, and all do the same arithmetic.
#pragma once

#include <nccl.h>

#include <cstdint>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "tests/harness/nccl_algorithms.h"
#include "tests/harness/peer_mesh.h"
#include "tests/harness/streams.h"

namespace lockstep::harness {

// The part of a communicator that its queued work uses, and may keep alive.
struct NcclRank {
  int rank = 0;
  int rank_count = 1;
  int device = 0;
  std::vector<int> ring;           // The ranks, in the order of a sum.
  std::unique_ptr<PeerMesh> mesh;  // Null once it is aborted or destroyed.
  ncclResult_t async_error = ncclSuccess;
  // Collectives run in the order they were queued, whatever their streams.
  int64_t queued = 0;
  int64_t finished = 0;
  // Of those queued, the sends and receives, which not all ranks join.
  int64_t transfer_groups = 0;
  // Each captured collective holds a copy of this.
  std::shared_ptr<int> graph_token = std::make_shared<int>();
  std::thread::id owner = std::this_thread::get_id();
};

struct Collective {
  NcclFunction function = kAllReduce;
  const void* send = nullptr;
  void* receive = nullptr;
  size_t count = 0;  // Of one rank's share, except in an all-reduce.
  ncclDataType_t type = ncclFloat32;
  ncclRedOp_t op = ncclSum;
  NcclAlgorithm algorithm = NcclAlgorithm::kRing;
};

// Checks the type, the operator, both buffers and how they overlap.
ncclResult_t CheckCollective(const Collective& collective,
                             const NcclRank& self);

Work CollectiveWork(const Collective& collective,
                    const std::shared_ptr<NcclRank>& self, bool captured);

}  // namespace lockstep::harness
