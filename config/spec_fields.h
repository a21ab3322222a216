// JobSpec's fields as a job file spells them.
#pragma once

#include <google/protobuf/message.h>

#include <map>
#include <optional>
#include <string>

#include "base/status.h"

namespace lockstep {

// PRECISION_BF16 is "bf16".
std::string SpellEnum(const google::protobuf::EnumValueDescriptor& value);

template <typename Enum>
std::string SpellEnum(Enum value) {
  return SpellEnum(
      *google::protobuf::GetEnumDescriptor<Enum>()->FindValueByNumber(value));
}

// Sets a field that is neither repeated nor a message. An error's message is
// written to follow the key: "is "x", but must be ...".
absl::Status SetScalar(google::protobuf::Message& message,
                       const google::protobuf::FieldDescriptor& field,
                       const std::string& text);

// true, yes or on; false, no or off; in any case.
std::optional<bool> ParseTruth(const std::string& text);

// Whether the field's keys are the user's own, as template_variables' are.
bool HasFreeKeys(const google::protobuf::FieldDescriptor& field);

// Every scalar that is set, by its dotted key under `prefix`. A field with free
// keys is one value, in JSON.
std::map<std::string, std::string> Flatten(
    const google::protobuf::Message& message, const std::string& prefix);

// Refuses fields and enum values that this build does not know, which a newer
// client can send, rather than train without them.
absl::Status CheckAllKnown(const google::protobuf::Message& message);

}  // namespace lockstep
