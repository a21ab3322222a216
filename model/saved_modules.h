// model.lora.modules_to_save: the modules that train in full beside an adapter.
#pragma once

#include <string>
#include <vector>

#include "base/json.h"
#include "lockstep/v1/job.pb.h"
#include "model/config_keys.h"
#include "model/hf_tensor.h"

namespace lockstep {

struct ModelDescription;

// By PEFT's rule: the entry is the name, or the last dotted parts, of a module
// that the tensor is anywhere within. A tied embedding is also "lm_head".
bool SavesTensor(const std::string& entry, const HfTensor& tensor,
                 bool has_tied_head);
bool IsSaved(const v1::ModelSpec::Lora& lora, const HfTensor& tensor,
             bool has_tied_head);

// Whether the embedding or the head is among them.
bool SavesATable(const v1::ModelSpec::Lora& lora, const v1::ModelShape& shape);
bool SavesPerLayerTable(const v1::ModelSpec::Lora& lora,
                        const v1::ModelShape& shape);

// Takes those of adapter_config.json that name something in `base`.
void ReadSavedModules(const ConfigKeys& keys, const ModelDescription& base,
                      v1::ModelSpec::Lora& lora);

// Adds them to adapter_config.json.
void DescribeSavedModules(const ModelDescription& model,
                          const v1::ModelSpec::Lora& lora, Json& config);

}  // namespace lockstep
