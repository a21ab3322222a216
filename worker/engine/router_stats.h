#pragma once

#include <memory>

#include "data/batch.h"
#include "lockstep/v1/job.pb.h"
#include "worker/engine/arena.h"
#include "worker/engine/rank_streams.h"

namespace lockstep {

// A step's balance loss and its experts' loads, over all ranks. Its methods
// only queue work, but for Report. Ownership: borrows the arena and the
// streams.
class RouterStats {
 public:
  // Null for a model without experts.
  static absl::StatusOr<std::unique_ptr<RouterStats>> Create(
      const Arena& arena, RankStreams& streams);

  // For each batch of a step, before its work is queued.
  void CountDocuments(const Batch& batch, int64_t tokens);
  // The loss is a mean over all ranks' documents, so backward needs their
  // number. It travels during the first forward pass.
  void ShareDocuments();
  void AwaitDocuments();
  // Once the plan's totals have been summed over the ranks.
  void Download();

  // Once all that is done.
  void Report(v1::StepMetrics& metrics) const;

 private:
  // Each layer's loads follow.
  struct OnHost {
    double own_documents;
    double documents;
    double loss_sum;
  };

  RouterStats(const Arena& arena, RankStreams& streams, Memory staging);

  OnHost& host() const { return *reinterpret_cast<OnHost*>(staging_.get()); }

  const Tensor documents_;
  const Tensor loss_sum_;
  const Tensor loads_;
  RankStreams& streams_;
  Event& documents_shared_;
  bool owes_wait_ = false;
  Memory staging_;
};

}  // namespace lockstep
