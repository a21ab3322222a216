#pragma once

#include <google/protobuf/text_format.h>

#include "config/resolve.h"
#include "fit/fit.h"
#include "tests/support/files.h"
#include "tests/support/status_matchers.h"

namespace lockstep {

// A resolved and fitted job on one of tests/golden's models, with `changes` in
// protobuf's text format.
inline v1::ResolvedJob TinyJob(const std::string& family,
                               const std::string& changes) {
  v1::JobSpec spec;
  spec.mutable_model()->set_path(SourcePath("tests/golden/" + family));
  spec.mutable_data()->add_train()->set_path(
      SourcePath("tests/golden/tokens.bin"));
  spec.mutable_data()->set_sequence_length(24);
  spec.mutable_training()->set_steps(20);
  spec.mutable_optimizer()->mutable_adamw()->set_weight_decay(0.1);
  spec.set_output_dir("/unused");
  EXPECT_TRUE(google::protobuf::TextFormat::MergeFromString(changes, &spec));
  v1::ResolvedJob job = ValueOf(ResolveJob(spec, ResolveFor::kTraining)).job;
  FitJob(job, CpuNode(int64_t{1} << 34, 1));
  return job;
}

}  // namespace lockstep
