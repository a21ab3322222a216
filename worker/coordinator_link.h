#pragma once

#include <memory>
#include <string>

#include "comm/communicator.h"
#include "lockstep/internal/worker_task.pb.h"
#include "lockstep/v1/job.pb.h"

namespace lockstep {

// A worker's line to the coordinator. Reports are queued and sent by a thread
// of their own, so no step waits for the coordinator; while it is away or
// behind, they are dropped. The destructor gives what is queued a moment to
// arrive. Errors: Put and Get give UNAVAILABLE once the attempt is over.
class CoordinatorLink : public Rendezvous {
 public:
  static std::unique_ptr<CoordinatorLink> Connect(const std::string& address,
                                                  const internal::WorkerId& id);

  virtual void ReportReady(int step, int total_steps) = 0;
  virtual void ReportStep(const v1::StepMetrics& metrics) = 0;
  virtual void ReportNotice(const std::string& text) = 0;
};

}  // namespace lockstep
