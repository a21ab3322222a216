// The keys that say what trains: lora, adapter, quantize, freeze and
// add_tokens.
#pragma once

#include "config/resolve.h"

namespace lockstep {

// Fills in their defaults, reads the adapter's config, gives the added tokens
// their ids and room in the shape, and checks every name against the model.
// Errors: as ResolveJob's.
absl::Status ResolveAdaptation(Resolution& resolution);

// `lora: {}`, resolved.
v1::ModelSpec::Lora DefaultLora();

}  // namespace lockstep
