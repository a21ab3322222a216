#include "worker/storage/checkpoint/replica_check.h"

#include <algorithm>

#include "base/checksum.h"

namespace lockstep {

namespace {

struct WeightChecksums {
  uint64_t replicated;
  uint64_t shard;  // Only the ranks with the same shard agree on it.
};

absl::StatusOr<uint64_t> ChecksumOnDevice(Trainer& trainer,
                                          const std::vector<Tensor>& tensors,
                                          std::span<std::byte> staging) {
  Checksum checksum;
  for (const Tensor& weights : tensors) {
    const int64_t piece_size = std::ssize(staging) / SizeOf(weights.dtype);
    for (int64_t i = 0; i < CeilDiv(weights.cols, piece_size); ++i) {
      const Tensor piece = weights.Cols(Block(weights.cols, piece_size, i));
      RETURN_IF_ERROR(trainer.model().Download(piece, staging.data()));
      checksum.Add({reinterpret_cast<const char*>(staging.data()),
                    static_cast<size_t>(piece.bytes())});
    }
  }
  return checksum.Value();
}

absl::Status CheckAgreement(std::vector<uint64_t> notes, uint64_t note,
                            int rank, int step) {
  if (std::ranges::count(notes, note) == std::ssize(notes))
    return absl::OkStatus();

  // If one value has a majority, it is the median.
  std::ranges::sort(notes);
  const uint64_t median = notes[notes.size() / 2];
  if (note != median &&
      2 * std::ranges::count(notes, median) > std::ssize(notes)) {
    return Error(absl::StatusCode::kInternal,
                 "The weights of rank {} differ from the other ranks' after "
                 "step {}, so nothing was saved. Check that machine's memory "
                 "and GPU.",
                 rank, step);
  }
  return Error(absl::StatusCode::kUnavailable,
               "The ranks' weights differ after step {}, so nothing was saved.",
               step);
}

}  // namespace

absl::Status CheckReplicas(Trainer& trainer, int rank, int step,
                           std::span<std::byte> staging) {
  const Workload& work = trainer.work();
  std::vector<Tensor> shards;
  for (const BucketShard& shard : trainer.model().shards()) {
    if (!shard.weights.present() && work.replicas() > 1)
      shards.push_back(shard.owned_weights);
  }
  WeightChecksums own{};
  ASSIGN_OR_RETURN(
      own.replicated,
      ChecksumOnDevice(trainer, trainer.model().ReplicatedWeights(), staging));
  ASSIGN_OR_RETURN(own.shard, ChecksumOnDevice(trainer, shards, staging));
  ASSIGN_OR_RETURN(const std::vector<WeightChecksums> all,
                   trainer.exchange().AllGather(own));
  std::vector<uint64_t> replicated;
  std::vector<std::vector<uint64_t>> by_shard(work.shard_group);
  for (size_t i = 0; i < all.size(); ++i) {
    replicated.push_back(all[i].replicated);
    by_shard[i % work.shard_group].push_back(all[i].shard);
  }
  RETURN_IF_ERROR(CheckAgreement(replicated, own.replicated, rank, step));
  // The other shards' ranks fail as soon as these have gone.
  return CheckAgreement(by_shard[rank % work.shard_group], own.shard, rank,
                        step);
}

}  // namespace lockstep
