#include "worker/control/request_agreement.h"

namespace lockstep {

bool RequestAgreement::HasNew(const Requests& own) const {
  return (own.stop && !agreed_.stop) || (own.save && !agreed_.save) ||
         (own.trace && !agreed_.trace);
}

absl::StatusOr<std::vector<SaveStatus>> RequestAgreement::AgreeOnRequests(
    const RankStatus& own) {
  ASSIGN_OR_RETURN(const std::vector<RankStatus> ranks, all_gather_(own));
  std::vector<SaveStatus> saves;
  saves.reserve(ranks.size());
  for (const RankStatus& rank : ranks) {
    agreed_.stop |= rank.requests.stop;
    agreed_.save |= rank.requests.save;
    agreed_.trace |= rank.requests.trace;
    saves.push_back(rank.save);
  }
  return saves;
}

}  // namespace lockstep
