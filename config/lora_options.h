// What a job must settle, and may not ask, of LoRA's dropout and saved modules.
#pragma once

#include "config/resolve.h"
#include "model/description.h"

namespace lockstep {

// Makes model.lora that of model.adapter, which is `stored`. Only its dropout
// may be the job's own.
absl::Status AdoptLora(const v1::ModelSpec::Lora& stored,
                       Resolution& resolution);

absl::Status ResolveDropout(v1::ModelSpec::Lora& lora);

absl::Status CheckSavedModules(const ModelDescription& model,
                               const v1::ModelSpec& spec);

}  // namespace lockstep
