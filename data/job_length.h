#pragma once

#include "data/dataset.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

// How much of its training data a job takes.
struct JobLength {
  // The positions in the dataset that `step` takes, which is after
  // `resumed_step`. With `epochs` the last step may be short, so that no
  // sequence is seen once too often.
  Range PositionsOf(int64_t step) const {
    return Block(sequences - resumed_sequences, batch_size,
                 step - resumed_step - 1)
        .Shifted(resumed_sequences);
  }
  int steps() const {
    return static_cast<int>(
        resumed_step +
        CeilDiv(std::max<int64_t>(0, sequences - resumed_sequences),
                batch_size));
  }

  // The length of this job when it goes on from `step`, having taken so many
  // sequences. They are fewer than full steps' if it once ended on a short one.
  JobLength ResumedAt(int64_t step, int64_t taken) const {
    const int64_t shortfall = counts_steps ? step * batch_size - taken : 0;
    return {sequences - shortfall, batch_size, counts_steps, step, taken};
  }

  int64_t sequences = 0;
  int64_t batch_size = 0;
  bool counts_steps = false;  // And not epochs.
  int64_t resumed_step = 0;
  int64_t resumed_sequences = 0;
};

// Refuses data that is too little for the job.
absl::StatusOr<JobLength> LengthOf(const v1::JobSpec& spec,
                                   const Dataset& train);

}  // namespace lockstep
