#include "worker/engine/stores/fp8_scalings.h"

namespace lockstep {
namespace {

static_assert(sizeof(Fp8Scaling) == kFloatsInAnFp8Scaling * sizeof(float));

// An outlier counts for half as much after 34 steps.
constexpr float kMagnitudeDecay = 0.98F;

}  // namespace

Fp8Scalings::Fp8Scalings(const Arena& arena, Stream& compute,
                         CommunicationLane& lane, Memory staging)
    : all_(arena[arena.plan().fp8_scalings]),
      compute_(compute),
      lane_(lane),
      staging_(std::move(staging)) {}

Fp8Scaling* Fp8Scalings::table() const {
  return all_.present() ? reinterpret_cast<Fp8Scaling*>(all_.At(lane_.rank()))
                        : nullptr;
}

absl::Status Fp8Scalings::Restore(std::span<const float> magnitudes) {
  const std::span<Fp8Scaling> scalings = on_host();
  if (!magnitudes.empty() && magnitudes.size() != scalings.size())
    return DataLoss("The checkpoint has {} FP8 scales, and this job {}.",
                    magnitudes.size(), scalings.size());
  if (scalings.empty()) return absl::OkStatus();
  needs_calibration_ = magnitudes.empty();
  for (size_t i = 0; i < scalings.size(); ++i) {
    const DType format = Fp8FormatOf(static_cast<Fp8Operand>(i % kFp8Operands));
    scalings[i] =
        Fp8Scaling::For(format, magnitudes.empty() ? 0 : magnitudes[i])
            .Next(/*largest=*/0, /*decay=*/1);
  }
  compute_.Copy(scalings.data(), table(),
                static_cast<int64_t>(scalings.size_bytes()));
  return absl::OkStatus();
}

void Fp8Scalings::Update(const UpdateState* state) {
  Share(kMagnitudeDecay, state);
}

// A scale that is far off spoils what the layers after it see. The residual
// stream passes by them all, so three rounds settle any depth.
void Fp8Scalings::Calibrate(const std::function<void()>& queue_passes) {
  constexpr int kRounds = 3;
  for (int round = 0; round < kRounds; ++round) {
    queue_passes();
    Share(/*decay=*/0, /*state=*/nullptr);
  }
  needs_calibration_ = false;
}

std::vector<float> Fp8Scalings::magnitudes() const {
  std::vector<float> values;
  for (const Fp8Scaling& scaling : on_host())
    values.push_back(scaling.remembered);
  return values;
}

std::span<Fp8Scaling> Fp8Scalings::on_host() const {
  return {reinterpret_cast<Fp8Scaling*>(staging_.get()),
          static_cast<size_t>(all_.cols / kFloatsInAnFp8Scaling)};
}

void Fp8Scalings::Share(float decay, const UpdateState* state) {
  if (!all_.present()) return;
  lane_.FollowCompute();
  lane_.AllGather(CommunicationLane::Among::kAll, all_);
  lane_.AwaitAll();
  compute_.Run(UpdateFp8Scalings{all_, lane_.rank(), decay, state});
  compute_.Copy(table(), staging_.get(),
                static_cast<int64_t>(on_host().size_bytes()));
}

}  // namespace lockstep
