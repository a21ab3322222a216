// The coordinator's series.
#pragma once

#include "lockstep/v1/diagnosis.pb.h"
#include "server/cluster/cluster.h"
#include "server/monitor/metric_set.h"

namespace lockstep {

// The queue, the nodes and their devices. `now` is the time of day.
void AddClusterMetrics(const Cluster& cluster,
                       const google::protobuf::Timestamp& now,
                       MetricSet& metrics);

// For a job that has started and not ended. `diagnosis` is of its running
// attempt, or empty.
void AddJobMetrics(const v1::Job& job, const v1::Diagnosis& diagnosis,
                   const google::protobuf::Timestamp& now, MetricSet& metrics);

}  // namespace lockstep
