// PEFT's adapters for experts. They have an A and a B for each expert's module,
// or else, through "target_parameters", one pair for each fused tensor.
#pragma once

#include "model/config_keys.h"
#include "model/description.h"
#include "model/peft.h"

namespace lockstep {

// Gives the adapter's tensors the names that the inventory has for them, and
// sets its fused_rank. It refuses ranks and alphas that differ between modules
// other than as PEFT has them for gate and up.
void ReadExpertAdapters(const ConfigKeys& keys, const ModelDescription& base,
                        PeftAdapter& adapter);

// Whether the job goes on with an adapter whose gate and up are one module.
inline bool StartsFromFusedAdapter(const v1::ModelShape& shape) {
  return shape.experts().shared_adapter_rank() > 0;
}

// Whether the adapter has an A for the module, in either layout.
bool Adapts(const PeftAdapter& adapter, const std::string& module);

// The inventory's adapter_tensors, under the names that PEFT's files have.
std::vector<HfTensor> StoredAdapterTensors(const ModelDescription& model);

// Amends the adapter_config.json that a model without experts would have.
void DescribeExpertAdapters(const ModelDescription& model, Json& config);

}  // namespace lockstep
