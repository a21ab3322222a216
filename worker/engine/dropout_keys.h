#pragma once

#include <memory>

#include "worker/engine/arena.h"
#include "worker/engine/micro_batch.h"
#include "worker/engine/rank_streams.h"

namespace lockstep {

// Gives each token of a step the random bits that its dropout masks come from.
// They depend on the seed, the update's number, the sequence's place in the
// global batch and the token's in the sequence, and so on no layout. They are
// data on the device, so a graph replays with each step's.
// Ownership: borrows the arena and the streams.
class DropoutKeys {
 public:
  // Null for a job without dropout.
  static absl::StatusOr<std::unique_ptr<DropoutKeys>> Create(
      const Arena& arena, const Workload& work, RankStreams& streams);

  // For each batch of a step, once the last one's work is done. `update` counts
  // from 1, and stays the same when a step is tried again. `tokens` includes
  // any rows of padding after the batch's own.
  void Upload(const Batch& batch, int64_t update, int64_t tokens);

  Tensor Of(const MicroBatch& batch) const {
    return keys_.Cols(
        Range{0, batch.tokens.cols}.Shifted(batch.place.first_token));
  }

 private:
  DropoutKeys(const Tensor& keys, const Workload& work, RankStreams& streams,
              Memory staging);

  std::vector<SequencePlace> PlacesOf(const Batch& batch) const;

  const Tensor keys_;
  const Workload& work_;
  RankStreams& streams_;
  Memory staging_;
};

}  // namespace lockstep
