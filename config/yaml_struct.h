#pragma once

#include <google/protobuf/struct.pb.h>

#include "base/status.h"
#include "config/yaml_document.h"

namespace lockstep {

// Adds the entries of a mapping whose keys are the user's own. A value that is
// not quoted is a boolean or a number if it looks like one, and null removes
// its key. An error's message is written to follow the mapping's key.
absl::Status MergeIntoStruct(const YamlNode& mapping,
                             google::protobuf::Struct& object);

}  // namespace lockstep
