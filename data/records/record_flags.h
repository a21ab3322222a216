// Keys that other trainers use to say what is to be trained, or that bring
// something other than text.
#pragma once

#include <optional>
#include <string_view>

#include "data/finding.h"
#include "data/jinja/value.h"
#include "data/records/record_keys.h"

namespace lockstep {

// Such as `weight`, `train` and `loss`.
bool IsTrainFlag(std::string_view key);

// What the flags of a message, or of a part of its content, say; nullopt if it
// has none. Those whose meaning is not clear are refused.
std::optional<bool> ReadTrainFlags(const Value& object, Findings& findings);

// Refuses a message that has images, audio or video beside its content.
void RefuseMedia(const Value& message, Findings& findings);

// Refuses a record for the keys that nothing took and that change what it
// means. `answers` is what the trained text was taken from; undefined for a
// document.
void RefuseChangedMeaning(const RecordKeys& keys, const Value& answers,
                          Findings& findings);

}  // namespace lockstep
