#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "base/status.h"
#include "worker/control/save_protocol.h"

namespace lockstep {

// What any one rank requests, all do.
struct Requests {
  bool stop = false;
  bool save = false;
  bool trace = false;

  bool operator==(const Requests&) const = default;
};

// What one rank tells the others between steps.
struct RankStatus {
  Requests requests;
  SaveStatus save;
};

// The requests that a gang has agreed on, until they are carried out. An
// all-gather at every step would stall the device, so the step's own collective
// carries a vote, and the ranks gather only once one of them has voted.
// Threading: the step loop's thread, but HasNew may be called during a step.
// All ranks call the methods that are not const in the same order.
class RequestAgreement {
 public:
  // Returns every rank's status, by rank.
  using AllGather =
      std::function<absl::StatusOr<std::vector<RankStatus>>(const RankStatus&)>;

  explicit RequestAgreement(AllGather all_gather)
      : all_gather_(std::move(all_gather)) {}

  // Whether `own` has a request that the gang does not have yet.
  bool HasNew(const Requests& own) const;
  // A collective. Returns how far each rank is with the save in flight.
  absl::StatusOr<std::vector<SaveStatus>> AgreeOnRequests(
      const RankStatus& own);

  // The same on every rank. A request to stop is never withdrawn.
  const Requests& agreed() const { return agreed_; }
  void NoteSaveBegun() { agreed_.save = false; }
  void NoteTraceBegun() { agreed_.trace = false; }

 private:
  AllGather all_gather_;
  Requests agreed_;
};

}  // namespace lockstep
