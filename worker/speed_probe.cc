#include "worker/speed_probe.h"

#include <algorithm>

#include "base/stopwatch.h"
#include "worker/dry_run.h"
#include "worker/trainer.h"

namespace lockstep {
namespace {

// On weights of zero, which take as long as any.
absl::StatusOr<StepTimes> TimeOnePass(v1::ResolvedJob job, Device& device,
                                      const Communicator& communicator) {
  v1::JobSpec& spec = *job.mutable_spec();
  const int sequences = spec.training().micro_batch_size();
  spec.mutable_training()->set_global_batch_size(sequences *
                                                 communicator.size());
  spec.mutable_tuning()->set_cuda_graph(false);
  AbsentPeers alone(communicator.rank(), communicator.size());
  const int64_t length = spec.data().sequence_length();
  const int64_t tokens = sequences * length;
  ASSIGN_OR_RETURN(const Memory staging,
                   device.AllocateStaging(3 * tokens * sizeof(int32_t)));
  const SequenceArrays arrays =
      SequenceArrays::Over(reinterpret_cast<int32_t*>(staging.get()), tokens);
  for (int64_t i = 0; i < tokens; ++i) {
    arrays.positions[i] = static_cast<int32_t>(i % length);
    arrays.tokens[i] = static_cast<int32_t>(i % job.shape().vocab_size());
  }
  ASSIGN_OR_RETURN(const auto trainer,
                   Trainer::Create(job, device, alone, [] { return false; }));
  ASSIGN_OR_RETURN(
      const StepResult result,
      trainer->Step(
          {.data = arrays, .sequences = sequences, .trained_tokens = tokens},
          /*learning_rate=*/0));
  return result.times;
}

// The median of a few. The first lap only connects the ranks and lines them up.
absl::StatusOr<double> TimeLap(const Tensor& data, int laps_a_sample,
                               Communicator& communicator, Stream& stream) {
  communicator.AllGather(data, stream);
  RETURN_IF_ERROR(stream.Synchronize());
  std::array<double, 3> samples{};
  for (double& seconds : samples) {
    const Stopwatch stopwatch;
    for (int i = 0; i < laps_a_sample; ++i)
      communicator.AllGather(data, stream);
    RETURN_IF_ERROR(stream.Synchronize());
    seconds = stopwatch.Seconds() / laps_a_sample;
  }
  std::ranges::sort(samples);
  return samples[1];
}

}  // namespace

absl::StatusOr<StepSpeeds> MeasureSpeeds(const v1::ResolvedJob& job,
                                         Device& device,
                                         Communicator& communicator) {
  ASSIGN_OR_RETURN(const StepTimes times,
                   TimeOnePass(job, device, communicator));

  // As large as a large bucket, where the model has that much to send.
  const int64_t most_bytes = WorkloadOf(job.spec()).on_gpu ? 64 << 20 : 4 << 20;
  const int workers = communicator.size();
  const int64_t part_bytes = RoundUp(
      CeilDiv(
          std::min(most_bytes, 4 * ParameterLayout(job.shape()).buffer_size()),
          workers),
      256);
  ASSIGN_OR_RETURN(const Memory memory, device.Allocate(part_bytes * workers));
  const auto table_of = [&](int64_t row_bytes) {
    return Tensor::Dense(memory.get(), DType::kF64, workers,
                         row_bytes / SizeOf(DType::kF64));
  };
  const auto stream = device.CreateStream(StreamRole::kCommunication);
  const Tensor small = table_of(sizeof(StepSpeeds));
  ASSIGN_OR_RETURN(const double latency,
                   TimeLap(small, 4, communicator, *stream));
  ASSIGN_OR_RETURN(const double large_seconds,
                   TimeLap(table_of(part_bytes), 1, communicator, *stream));
  // For a tiny model, noise can exceed the difference between the two.
  const double sending_seconds =
      std::max(large_seconds - latency, large_seconds / 10);
  const StepSpeeds own{
      .forward_seconds = times.forward_seconds,
      .backward_seconds = times.backward_seconds,
      .update_seconds = times.optimizer_seconds,
      .lap_latency_seconds = latency,
      .link_bytes_per_second =
          static_cast<double>(part_bytes * (workers - 1)) / sending_seconds};

  std::vector<StepSpeeds> all(workers);
  stream->Copy(&own, small.At(communicator.rank()), sizeof(own));
  communicator.AllGather(small, *stream);
  stream->Copy(small.data, all.data(), small.bytes());
  RETURN_IF_ERROR(stream->Synchronize());
  return *std::ranges::max_element(all, {}, &StepSpeeds::backward_seconds);
}

}  // namespace lockstep
