#include "data/job_length.h"

#include <cmath>

#include "base/units.h"

namespace lockstep {

absl::StatusOr<JobLength> LengthOf(const v1::JobSpec& spec,
                                   const Dataset& train) {
  const v1::TrainingSpec& training = spec.training();
  const int64_t batch_size = training.global_batch_size();
  if (training.has_epochs()) {
    const double sequences = std::max(
        1.0, std::round(training.epochs() * static_cast<double>(train.size())));
    if (sequences > 1e9 * static_cast<double>(batch_size)) {
      return InvalidArgument(
          "training.epochs is {}, which is over a billion steps. Lower it.",
          training.epochs());
    }
    return JobLength{std::llround(sequences), batch_size};
  }
  if (train.size() < batch_size) {
    return InvalidArgument(
        "{} has too little data: {} of {} tokens, where one step takes {}. Add "
        "data, or lower "
        "training.global_batch_size or data.sequence_length.",
        spec.data().train(0).path() + spec.data().train(0).hub(),
        Plural(train.size(), "sequence"), train.sequence_length(), batch_size);
  }
  return JobLength{training.steps() * batch_size, batch_size,
                   /*counts_steps=*/true};
}

}  // namespace lockstep
