#include "config/branch.h"

#include <cstdlib>

#include "base/file.h"
#include "config/key_errors.h"
#include "output/checkpoint_folders.h"
#include "output/output_record.h"

namespace lockstep {

absl::Status ResolveBranch(v1::JobSpec& spec) {
  if (!spec.has_branch_from()) return absl::OkStatus();
  v1::BranchSpec& branch = *spec.mutable_branch_from();
  if (RealPath(branch.output_dir()) == RealPath(spec.output_dir()))
    return InvalidArgument(
        "branch_from.output_dir is this job's own output_dir. Give the branch "
        "a new one.");
  const auto own = ReadOutputRecord(spec.output_dir()).value_or(std::nullopt);
  if (!branch.has_step() && own && own->identity().contains("branch_from.step"))
    branch.set_step(std::atoi(own->identity().at("branch_from.step").c_str()));
  if (ListKeptCheckpoints(spec.output_dir()).ok()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const CheckpointFolder kept,
                   AtKey("branch_from", FindKeptCheckpoint(branch.output_dir(),
                                                           branch.step())));
  branch.set_step(kept.step);
  if (spec.training().has_steps() && spec.training().steps() < kept.step)
    return InvalidArgument(
        "training.steps is {}, but the branch starts after step {}, and its "
        "steps count on from there. Raise it.",
        spec.training().steps(), kept.step);
  return absl::OkStatus();
}

}  // namespace lockstep
