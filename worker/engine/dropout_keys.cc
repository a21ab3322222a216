#include "worker/engine/dropout_keys.h"

#include <algorithm>

#include "base/checksum.h"
#include "base/random.h"
#include "worker/engine/context/sequence_part.h"

namespace lockstep {

absl::StatusOr<std::unique_ptr<DropoutKeys>> DropoutKeys::Create(
    const Arena& arena, const Workload& work, RankStreams& streams) {
  const Tensor keys = arena[arena.plan().dropout_keys];
  if (!keys.present()) return nullptr;
  ASSIGN_OR_RETURN(Memory staging,
                   streams.device().AllocateStaging(keys.bytes()));
  return std::unique_ptr<DropoutKeys>(
      new DropoutKeys(keys, work, streams, std::move(staging)));
}

DropoutKeys::DropoutKeys(const Tensor& keys, const Workload& work,
                         RankStreams& streams, Memory staging)
    : keys_(keys),
      work_(work),
      streams_(streams),
      staging_(std::move(staging)) {}

void DropoutKeys::Upload(const Batch& batch, int64_t update, int64_t tokens) {
  auto* keys = reinterpret_cast<uint32_t*>(staging_.get());
  // Padding's values reach FP8's scales, so they must repeat too.
  std::fill_n(keys, tokens, 0);
  const uint64_t step_seed = DeriveSeed(
      DeriveSeed(work_.training.seed(), Checksum().Add("dropout").Value()),
      update);
  const auto draw = [&](uint32_t* all) {
    for (const SequencePlace& place : PlacesOf(batch)) {
      Random random(DeriveSeed(step_seed, place.index));
      std::generate_n(all + place.tokens.begin, place.tokens.size(),
                      [&] { return static_cast<uint32_t>(random.Bits()); });
    }
  };
  SequencePart::Of(work_, streams_.lane().rank(), batch)
      .TakeFilled(draw, batch.sequences, keys);
  streams_.compute().Copy(keys, keys_.data, keys_.Cols({0, tokens}).bytes());
}

std::vector<SequencePlace> DropoutKeys::PlacesOf(const Batch& batch) const {
  if (batch.row_length > 0) return batch.places;
  const int64_t first = EvenPart(batch.global_sequences, work_.data_ranks(),
                                 work_.DataRankOf(streams_.lane().rank()))
                            .begin;
  const int64_t length = work_.whole_length();
  std::vector<SequencePlace> places(batch.sequences);
  for (int64_t row = 0; row < batch.sequences; ++row)
    places[row] = {{row * length, (row + 1) * length}, first + row};
  return places;
}

}  // namespace lockstep
