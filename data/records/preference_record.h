// Preference records, in TRL's shapes and LLaMA-Factory's.
#pragma once

#include <array>

#include "data/finding.h"
#include "data/jinja/value.h"
#include "data/records/record_options.h"

namespace lockstep {

// The chosen answer and the rejected one, each with the prompt, as ordinary
// records.
struct AnswerRecords {
  std::array<Value, 2> records;
  RecordOptions options;
};

absl::StatusOr<AnswerRecords> SplitPreference(const Value& record,
                                              const FieldMap& fields,
                                              Findings& findings);

}  // namespace lockstep
