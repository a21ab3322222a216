#pragma once

#include <span>

#include "kernels/device.h"
#include "plan/memory_plan.h"
#include "worker/engine/context/sequence_part.h"

namespace lockstep {

// Fills the Rope op's table, [positions, head size], and waits until it is
// there. Its last `short_positions` rows are a table for short documents.
absl::Status UploadRopeTable(const RopeSpec::Frequencies& rope,
                             const Tensor& table, int64_t short_positions,
                             Stream& stream);

// Each token's row of such a table. A document gets the factors that
// transformers would give it alone, whatever it is packed with.
void FindRopeRows(const MemoryPlan& plan, std::span<const int32_t> positions,
                  int32_t* rows);
// The same, for a part of each of a batch's rows.
void FindRopeRows(const MemoryPlan& plan, const Batch& batch,
                  const SequencePart& part, int32_t* rows);

}  // namespace lockstep
