#pragma once

#include <string>

#include "data/text_codec.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

// Refuses a teacher whose tokenizer gives other ids than the job's. Its chat
// template, BOS and EOS may differ, since it reads the job's own tokens. Where
// either has no tokenizer, only the models' vocabulary sizes can be compared.
// A job with no teacher passes.
absl::Status CheckTeacherVocabulary(const v1::ResolvedJob& job,
                                    const TextSettings& text,
                                    const std::string& teacher_dir);

}  // namespace lockstep
