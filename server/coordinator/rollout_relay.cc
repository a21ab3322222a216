#include "server/coordinator/rollout_relay.h"

#include "base/secrets.h"
#include "proto/policy_job.h"

namespace lockstep {
namespace {

// An agent must never wait for its worker, so a chunk and a few repeats of it
// fit in the buffer of the worker's socket.
constexpr int64_t kChunkBytes = 64 << 10;
constexpr double kSecondsBeforeResending = 2;

}  // namespace

RolloutRelay::Offer::Offer(RolloutRelay& relay, std::string job_id, int step,
                           std::string bytes)
    : relay_(relay),
      job_id_(std::move(job_id)),
      step_(step),
      bytes_(std::move(bytes)),
      // Random, since a worker can outlive the coordinator.
      call_(std::stoull(RandomHex(8), nullptr, 16)) {
  {
    const MutexLock lock(relay_.mutex_);
    relay_.jobs_[job_id_].offers.push_back(this);
  }
  relay_.Serve(job_id_);
}

RolloutRelay::Offer::~Offer() {
  const MutexLock lock(relay_.mutex_);
  JobState& job = relay_.jobs_.at(job_id_);
  job.offers.remove(this);
  if (job.offers.empty() && !job.request && job.last_answered_step == 0)
    relay_.jobs_.erase(job_id_);
}

std::optional<internal::StepAnswer> RolloutRelay::Offer::Await(
    Seconds timeout) {
  const MutexLock lock(relay_.mutex_);
  relay_.answered_.wait_for(relay_.mutex_, timeout,
                            [&] { return answer_.has_value(); });
  return answer_;
}

void RolloutRelay::Hear(const internal::WorkerReport& report, Send send) {
  const std::string& job_id = report.id().job_id();
  {
    const MutexLock lock(mutex_);
    JobState& job = jobs_[job_id];
    if (report.has_step_answer()) {
      job.last_answered_step = report.step_answer().metrics().step();
      for (Offer* offer : job.offers) {
        if (offer->step_ == job.last_answered_step)
          offer->answer_ = report.step_answer();
      }
      return answered_.notify_all();
    }
    job.request = {report, std::move(send)};
    job.last_answered_step = report.rollout_request().step() - 1;
  }
  Serve(job_id);
}

void RolloutRelay::Forget(const std::string& job_id) {
  const MutexLock lock(mutex_);
  const auto job = jobs_.find(job_id);
  if (job == jobs_.end()) return;
  job->second = {.offers = std::move(job->second.offers)};
  if (job->second.offers.empty()) jobs_.erase(job);
}

int RolloutRelay::LastAnsweredStep(const std::string& job_id) {
  const MutexLock lock(mutex_);
  const auto job = jobs_.find(job_id);
  return job == jobs_.end() ? 0 : job->second.last_answered_step;
}

internal::AgentCommand RolloutRelay::DeliveryOf(
    const internal::WorkerId& worker, const internal::RolloutChunk& chunk) {
  internal::AgentCommand command;
  internal::AgentCommand::Delivery& delivery = *command.mutable_delivery();
  *delivery.mutable_id() = worker;
  delivery.set_unasked(true);
  delivery.mutable_value()->set_key(kRolloutsKey);
  delivery.mutable_value()->set_value(chunk.SerializeAsString());
  return command;
}

void RolloutRelay::Serve(const std::string& job_id) {
  Request request;
  internal::RolloutChunk chunk;
  {
    const MutexLock lock(mutex_);
    const auto found = jobs_.find(job_id);
    if (found == jobs_.end() || !found->second.request) return;
    JobState& job = found->second;
    const internal::RolloutRequest wanted =
        job.request->report.rollout_request();
    Offer* chosen = nullptr;
    for (Offer* offer : job.offers) {
      if (offer->step_ == wanted.step() &&
          (chosen == nullptr || offer->call_ == wanted.call()))
        chosen = offer;
    }
    if (chosen == nullptr) return;
    request = *std::exchange(job.request, std::nullopt);
    const int attempt = request.report.id().attempt();
    const int64_t offset = chosen->call_ == wanted.call() ? wanted.offset() : 0;
    const bool may_be_on_its_way =
        attempt == chosen->sent_to_attempt_ && offset <= chosen->sent_offset_ &&
        chosen->since_sent_.Seconds() < kSecondsBeforeResending;
    if (may_be_on_its_way || offset < 0 || offset >= std::ssize(chosen->bytes_))
      return;
    chosen->sent_to_attempt_ = attempt;
    chosen->sent_offset_ = offset;
    chosen->since_sent_.Lap();
    chunk.set_step(chosen->step_);
    chunk.set_call(chosen->call_);
    chunk.set_offset(offset);
    chunk.set_total_bytes(std::ssize(chosen->bytes_));
    chunk.set_data(chosen->bytes_.substr(offset, kChunkBytes));
  }
  request.send(DeliveryOf(request.report.id(), chunk));
}

}  // namespace lockstep
