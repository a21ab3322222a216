#pragma once

#include "fit/disk_plan.h"
#include "fit/hardware.h"
#include "lockstep/v1/job_spec.pb.h"
#include "lockstep/v1/plan.pb.h"
#include "model/description.h"

namespace lockstep {

// Settles the layout that a resolved job left open, with the fastest choice
// that fits the hardware or else the smallest, and says what the job then
// needs.
v1::Plan FitJob(v1::ResolvedJob& job, const Hardware& hardware);

// ChooseLayout, but with 3% of the memory left free where some layout does,
// since what the runtime takes is only an allowance. It adds tiles or
// offloading only if nothing fits without, and splits sequences among the
// workers only if nothing fits even then.
bool ChooseRoomyLayout(const ModelDescription& model, v1::JobSpec& spec,
                       const Hardware& hardware);

// Fills in the whole job's time and disk space. FitJob has done so, unless the
// job is in epochs: its steps depend on its data.
void PlanWholeJob(const v1::JobSpec& spec, int steps, v1::Plan& plan);

// For a job that has been fitted.
DiskSizes PlanDiskSizes(const v1::ResolvedJob& job);

}  // namespace lockstep
