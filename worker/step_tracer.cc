#include "worker/step_tracer.h"

#include <utility>

namespace lockstep {
namespace {

// Later spans are left out, so that a trace stays within gRPC's 4 MiB.
constexpr int kMostSpans = 40'000;

const char* TrackOf(StreamRole stream) {
  if (stream == StreamRole::kCompute) return "compute";
  return stream == StreamRole::kTransfer ? "transfer" : "communication";
}

}  // namespace

StepTracer::HostSpan::~HostSpan() {
  if (!tracer_.tracing()) return;
  const double now = tracer_.since_origin_.Seconds();
  const double seconds = Seconds();
  tracer_.Add("host", name_, now - seconds, seconds, 0);
}

absl::Status StepTracer::Start() {
  ASSIGN_OR_RETURN(const std::vector<TraceProposal> proposals,
                   trainer_.exchange().AllGather(queue_.Propose()));
  const TraceProposal agreed = queue_.Choose(proposals);
  RETURN_IF_ERROR(trainer_.streams().BeginTrace());
  since_origin_.Lap();
  steps_left_ = agreed.steps;
  trace_.set_request_id(agreed.request_id);
  return absl::OkStatus();
}

void StepTracer::BeginStep(int step) {
  step_ = step;
  for (const internal::TraceRequest& request : link_.TakeTraceRequests())
    queue_.Add(request.id(), request.steps());
}

void StepTracer::EndStep() {
  if (!tracing()) return;
  AddDeviceSpans();
  if (steps_left_ == 1) return Finish();
  --steps_left_;
}

void StepTracer::Finish() {
  if (!tracing()) return;
  AddDeviceSpans();
  trainer_.streams().EndTrace();
  steps_left_ = 0;
  link_.ReportTrace(std::exchange(trace_, {}));
}

void StepTracer::AddDeviceSpans() {
  for (const StreamSpan& span : trainer_.streams().TakeTrace()) {
    const Activity& activity = span.activity;
    Add(TrackOf(span.stream),
        activity.bucket < 0
            ? activity.name
            : fmt::format("{} bucket {}", activity.name, activity.bucket),
        span.start_seconds, span.seconds, activity.bytes);
  }
}

void StepTracer::Add(const char* track, std::string name, double start_seconds,
                     double seconds, int64_t bytes) {
  if (trace_.spans_size() == kMostSpans) return;
  internal::RankTrace::Span& span = *trace_.add_spans();
  span.set_track(track);
  span.set_name(std::move(name));
  span.set_start_seconds(start_seconds);
  span.set_seconds(seconds);
  span.set_step(step_);
  span.set_bytes(bytes);
}

}  // namespace lockstep
