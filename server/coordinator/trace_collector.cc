#include "server/coordinator/trace_collector.h"

#include <algorithm>

#include "base/secrets.h"

namespace lockstep {
namespace {

constexpr int kDefaultTraceSteps = 3;
constexpr int kMaxTraceSteps = 100;
constexpr size_t kMaxTraceBytes = 128 << 20;
// A request or an answer is lost with its connection. Once the steps are over,
// that is what a longer silence means.
constexpr Seconds kTraceDelivery(30);

}  // namespace

absl::Status TraceCollector::Begin(const std::string& job_id, int steps) {
  if (steps == 0) steps = kDefaultTraceSteps;
  if (steps < 1 || steps > kMaxTraceSteps)
    return InvalidArgument("steps must be from 1 to {}.", kMaxTraceSteps);
  if (captures_.try_emplace(job_id, Capture{steps}).second)
    return absl::OkStatus();
  return Error(absl::StatusCode::kAborted,
               "{} is being traced already. Try again when that is done.",
               job_id);
}

absl::StatusOr<std::optional<JobTrace>> TraceCollector::Poll(
    const JobRecord& record, Seconds uptime,
    std::vector<action::TellAgent>& orders) {
  Capture& capture = captures_.at(record.id());
  if (capture.request_id == 0) {
    if (record.job().state() != v1::Job::RUNNING)
      return FailedPrecondition("{} is not running.", record.id());
    // A worker that is still meeting its peers expects only their values.
    if (record.job().workers(0).has_metrics()) capture.AskRanks(record, orders);
    return std::nullopt;
  }
  if (capture.bytes > kMaxTraceBytes) {
    return Error(absl::StatusCode::kResourceExhausted,
                 "The trace is over {} MiB. Ask for fewer steps.",
                 kMaxTraceBytes >> 20);
  }
  const v1::Job& asked = capture.trace.job;
  if (record.job().step() > asked.step() + capture.steps + 3)
    capture.give_up_at = std::min(capture.give_up_at, uptime + kTraceDelivery);
  if (std::ssize(capture.trace.ranks) < asked.workers_size() &&
      record.has_gang() && record.job().attempt() == asked.attempt() &&
      uptime < capture.give_up_at)
    return std::nullopt;
  if (std::ranges::any_of(capture.trace.ranks, [](const auto& rank) {
        return rank.second.spans_size() > 0;
      }))
    return std::move(capture.trace);
  return Error(absl::StatusCode::kAborted,
               "No step of {} was traced: its workers stopped first, or lost "
               "the coordinator. Try again while it runs.",
               record.id());
}

void TraceCollector::Capture::AskRanks(const JobRecord& record,
                                       std::vector<action::TellAgent>& orders) {
  trace.job = record.job();
  request_id = 1 + std::stoll(RandomHex(7), nullptr, 16);
  internal::TraceRequest request;
  request.set_id(request_id);
  request.set_steps(steps);
  for (const int rank : record.stored.attempt().live_ranks()) {
    action::TellAgent order{record.hosts[rank]->name()};
    auto& delivery = *order.command.mutable_delivery();
    *delivery.mutable_id() = record.IdOf(rank);
    delivery.mutable_value()->set_key("trace");
    delivery.mutable_value()->set_value(request.SerializeAsString());
    delivery.set_unasked(true);
    orders.push_back(std::move(order));
  }
}

void TraceCollector::Hear(const internal::WorkerReport& report) {
  const auto found = captures_.find(report.id().job_id());
  if (found == captures_.end()) return;
  Capture& capture = found->second;
  const int rank = report.id().rank();
  if (report.trace().request_id() != capture.request_id || rank < 0 ||
      rank >= capture.trace.job.workers_size())
    return;
  capture.bytes += report.ByteSizeLong();
  if (capture.bytes <= kMaxTraceBytes)
    capture.trace.ranks[rank] = report.trace();
}

}  // namespace lockstep
