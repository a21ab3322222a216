// NCCL's communicators, whose functions nccl.h declares.
#pragma once

namespace lockstep::harness {

// Hangs up on every peer, as the end of the process would.
void DropCommunicators();

}  // namespace lockstep::harness
