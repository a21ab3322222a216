#include "worker/engine/router_stats.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

namespace lockstep {
namespace {

// As BalanceLoss finds them, without padding.
int64_t DocumentsIn(const SequenceArrays& data, int64_t tokens) {
  int64_t documents = 0;
  for (int64_t i = 0; i < tokens; ++i) {
    const bool goes_on = i + 1 < tokens && data.positions[i + 1] > 0;
    if (data.positions[i] == 0 && (goes_on || data.targets[i] != kNoTarget))
      ++documents;
  }
  return documents;
}

}  // namespace

absl::StatusOr<std::unique_ptr<RouterStats>> RouterStats::Create(
    const Arena& arena, RankStreams& streams) {
  const Buffer& loads = arena.plan().expert_loads;
  if (!loads.present()) return nullptr;
  ASSIGN_OR_RETURN(Memory staging,
                   streams.device().AllocateStaging(int64_t{sizeof(OnHost)} +
                                                    loads.bytes()));
  return std::unique_ptr<RouterStats>(
      new RouterStats(arena, streams, std::move(staging)));
}

RouterStats::RouterStats(const Arena& arena, RankStreams& streams,
                         Memory staging)
    : documents_(arena[arena.plan().documents]),
      loss_sum_(arena[arena.plan().balance_loss]),
      loads_(arena[arena.plan().expert_loads]),
      streams_(streams),
      documents_shared_(streams.lane().NewEvent()),
      staging_(std::move(staging)) {}

void RouterStats::CountDocuments(const Batch& batch, int64_t tokens) {
  const int64_t share_of_step =
      streams_.lane().rank() == 0 ? batch.step_documents : 0;
  host().own_documents = static_cast<double>(
      batch.step_documents > 0 ? share_of_step
                               : DocumentsIn(batch.data, tokens));
}

void RouterStats::ShareDocuments() {
  CommunicationLane& lane = streams_.lane();
  streams_.compute().Copy(&host().own_documents, documents_.data,
                          sizeof(double));
  lane.FollowCompute();
  lane.AllReduce(CommunicationLane::Among::kAll, documents_);
  lane.stream().Record(documents_shared_);
  owes_wait_ = true;
}

void RouterStats::AwaitDocuments() {
  if (std::exchange(owes_wait_, false))
    streams_.lane().AwaitEvent(documents_shared_);
}

void RouterStats::Download() {
  Stream& stream = streams_.compute();
  stream.Copy(documents_.data, &host().documents, sizeof(double));
  stream.Copy(loss_sum_.data, &host().loss_sum, sizeof(double));
  stream.Copy(loads_.data, &host() + 1, loads_.bytes());
}

void RouterStats::Report(v1::StepMetrics& metrics) const {
  metrics.set_router_balance_loss(host().loss_sum /
                                  std::max(1.0, host().documents));
  const auto* all = reinterpret_cast<const double*>(&host() + 1);
  double busiest = 0;
  auto fewest = static_cast<double>(loads_.cols);
  for (int64_t layer = 0; layer < loads_.rows; ++layer) {
    const std::span loads(all + layer * loads_.cols, loads_.cols);
    const double picks = std::reduce(loads.begin(), loads.end());
    if (picks == 0) continue;
    double entropy = 0;
    for (const double load : loads)
      entropy -= load > 0 ? load / picks * std::log(load / picks) : 0;
    busiest = std::max(busiest, std::ranges::max(loads) / picks);
    fewest = std::min(fewest, std::exp(entropy));
  }
  metrics.set_expert_load_max(busiest * static_cast<double>(loads_.cols));
  metrics.set_effective_experts_min(fewest);
}

}  // namespace lockstep
