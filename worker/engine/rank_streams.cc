#include "worker/engine/rank_streams.h"

namespace lockstep {

absl::Status RankStreams::Drain() {
  RETURN_IF_ERROR(compute_.Synchronize());
  spans_.clear();
  for (TimedStream* stream : {&transfer_, &compute_, &lane_.stream()})
    stream->Collect(trace_origin_.get(), spans_);
  if (trace_origin_) trace_.insert(trace_.end(), spans_.begin(), spans_.end());
  return absl::OkStatus();
}

absl::Status RankStreams::Download(const Tensor& from, void* to) {
  compute_.Begin({.name = "download", .bytes = from.bytes()});
  compute_.Copy(from.data, to, from.bytes());
  return Drain();
}

absl::Status RankStreams::BeginTrace() {
  trace_origin_ = device_.CreateTimedEvent();
  compute_.Record(*trace_origin_);
  return Drain();
}

}  // namespace lockstep
