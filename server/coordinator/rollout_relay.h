#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <string>

#include "base/mutex.h"
#include "base/stopwatch.h"
#include "lockstep/internal/agent_messages.pb.h"
#include "server/cluster/policy.h"

namespace lockstep {

// Passes callers' rollouts to rank 0 of their job, and its answers back. None
// of it is stored: rank 0 repeats its request, and a caller its call.
// Threading: any thread may call any method.
class RolloutRelay {
 public:
  // To the agent that a request came from. It must not block.
  using Send = std::function<void(internal::AgentCommand)>;

  // One call's serialized StoredRollouts, which rank 0 may fetch while it
  // lives.
  class Offer {
   public:
    Offer(RolloutRelay& relay, std::string job_id, int step, std::string bytes);
    Offer(const Offer&) = delete;
    ~Offer();

    // The step's answer, which may be to another call's rollouts.
    std::optional<internal::StepAnswer> Await(Seconds timeout);

   private:
    friend class RolloutRelay;

    RolloutRelay& relay_;
    const std::string job_id_;
    const int step_;
    const std::string bytes_;
    const uint64_t call_;
    // The relay's mutex guards the rest.
    std::optional<internal::StepAnswer> answer_;
    int sent_to_attempt_ = 0;
    int64_t sent_offset_ = 0;
    Stopwatch since_sent_;
  };

  // A rollout_request or a step_answer, from a current attempt.
  void Hear(const internal::WorkerReport& report, Send send);
  // Once the job's workers are gone.
  void Forget(const std::string& job_id);

  // Since then, or 0. A shared file system may not show its answer yet.
  int LastAnsweredStep(const std::string& job_id);

  // Wakes a rank that waits for rollouts.
  static internal::AgentCommand DeliveryOf(const internal::WorkerId& worker,
                                           const internal::RolloutChunk& chunk);

 private:
  struct Request {
    internal::WorkerReport report;
    Send send;
  };
  struct JobState {
    std::list<Offer*> offers;        // Oldest first.
    std::optional<Request> request;  // It has had no chunk.
    int last_answered_step = 0;
  };

  // Answers the job's request, if an offer can.
  void Serve(const std::string& job_id) ABSL_LOCKS_EXCLUDED(mutex_);

  Mutex mutex_;
  std::condition_variable_any answered_;
  std::map<std::string, JobState> jobs_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lockstep
