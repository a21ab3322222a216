// Judges an attempt by its observations. docs/diagnosis.md gives the rules.
#pragma once

#include <functional>

#include "fit/hardware.h"
#include "lockstep/v1/diagnosis.pb.h"
#include "server/diagnosis/observations.h"

namespace lockstep {

struct AttemptFacts {
  const v1::Job& job;
  const v1::JobSpec& spec;        // As it was fitted for the attempt.
  const v1::ResolvedJob& models;  // For their shapes alone.
  const Observations& observations;
};

// `hardware` is asked for only if there are steps enough to judge.
v1::Diagnosis DiagnoseAttempt(const AttemptFacts& attempt,
                              const std::function<Hardware()>& hardware);

// Whether moving the job off the finding's nodes could cure it.
bool IsFaultOfNode(v1::Finding::Cause cause);

}  // namespace lockstep
