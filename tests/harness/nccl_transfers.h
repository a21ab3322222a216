// A group of sends and receives as work on a stream. It is stricter than NCCL:
// all that two ranks exchange in one's group must be in one group of the other.
#pragma once

#include <nccl.h>

#include <memory>
#include <vector>

#include "tests/harness/nccl_collective.h"

namespace lockstep::harness {

struct NcclTransfer {
  size_t bytes() const { return count * NcclTypeBytes(type); }

  bool sends = false;
  const void* buffer = nullptr;
  size_t count = 0;
  ncclDataType_t type = ncclUint8;
  int peer = 0;
};

// Checks the type, the peer and the buffer.
ncclResult_t CheckTransfer(const NcclTransfer& transfer, const NcclRank& self);
// They run at once, so no receive may overlap another transfer.
ncclResult_t CheckTransferGroup(const std::vector<NcclTransfer>& group);

Work TransferWork(const std::vector<NcclTransfer>& group,
                  const std::shared_ptr<NcclRank>& self, bool captured);

}  // namespace lockstep::harness
