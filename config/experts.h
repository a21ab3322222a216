// What a job must settle, and may not ask, for a mixture of experts.
#pragma once

#include "config/resolve.h"
#include "model/description.h"

namespace lockstep {

// Fills in training.router_balance. The job needs its shape.
absl::Status ResolveExperts(Resolution& resolution);

// Checks what `freeze`, `lora` and `quantize` have made of the experts.
absl::Status CheckExperts(const ModelDescription& model,
                          const v1::ModelSpec& spec);

}  // namespace lockstep
