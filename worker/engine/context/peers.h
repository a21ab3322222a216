#pragma once

#include "comm/communicator.h"

namespace lockstep {

// The workers that share this one's sequences, itself included. They are
// numbered from 0, in the order of their parts of a sequence.
class ContextPeers {
 public:
  virtual ~ContextPeers() = default;

  virtual int index() const = 0;
  // Runs after the computation that is queued so far, and before any later.
  virtual void AllToAll(PeerTransfers transfers) = 0;
};

}  // namespace lockstep
