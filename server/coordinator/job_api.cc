#include "server/coordinator/job_api.h"

#include <google/protobuf/util/time_util.h>

#include <algorithm>
#include <limits>
#include <ranges>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "server/monitor/cluster_metrics.h"

namespace lockstep {
namespace {

using Transaction = Coordinator::Transaction;

constexpr int kMaxPageSize = 1000;
// A listing lets others have the lock after this many jobs.
constexpr int kJobsListedAtOnce = 200;

bool PassesFilter(const v1::Job& job, const v1::ListJobsRequest& request) {
  return (request.name().empty() || job.name() == request.name()) &&
         (request.sweep().empty() || job.sweep() == request.sweep()) &&
         (request.states().empty() ||
          std::ranges::count(request.states(), job.state()) > 0);
}

absl::Status CheckOwnsJob(const Caller& caller, const Cluster& cluster,
                          const std::string& id, std::string_view verb) {
  ASSIGN_OR_RETURN(const JobRecord* record, cluster.FindJob(id));
  return caller.CheckOwns(id, record->job().owner(), verb);
}

}  // namespace

absl::StatusOr<v1::Job> JobApi::GetJob(const std::string& id) const {
  return coordinator_.Read(
      [&](const Cluster& cluster) -> absl::StatusOr<v1::Job> {
        ASSIGN_OR_RETURN(const JobRecord* record, cluster.FindJob(id));
        return cluster.Describe(*record);
      });
}

absl::StatusOr<v1::ListJobsResponse> JobApi::ListJobs(
    const v1::ListJobsRequest& request) const {
  if (!std::ranges::all_of(request.states(), v1::Job::State_IsValid))
    return InvalidArgument("states has one that this release does not know.");
  if (request.page_size() < 0)
    return InvalidArgument("page_size must be 0 or more.");
  int64_t after = 0;
  if (!request.page_token().empty() &&
      !absl::SimpleAtoi(request.page_token(), &after))
    return InvalidArgument("page_token must be a page's next_page_token.");
  const int size = request.page_size() == 0
                       ? std::numeric_limits<int>::max()
                       : std::min(request.page_size(), kMaxPageSize);
  v1::ListJobsResponse response;
  const auto list_some = [&](const Cluster& cluster) -> absl::StatusOr<bool> {
    auto entry = cluster.jobs().by_age().upper_bound(after);
    for (int i = 0; i < kJobsListedAtOnce; ++i, after = (entry++)->first) {
      if (entry == cluster.jobs().by_age().end()) return true;
      if (!PassesFilter(entry->second->job(), request)) continue;
      if (response.jobs_size() == size) {
        response.set_next_page_token(std::to_string(after));
        return true;
      }
      *response.add_jobs() = cluster.Summarize(*entry->second);
    }
    return false;
  };
  for (;; std::this_thread::yield()) {
    ASSIGN_OR_RETURN(const bool is_done, coordinator_.Read(list_some));
    if (is_done) return response;
  }
}

absl::StatusOr<v1::ListNodesResponse> JobApi::ListNodes(
    bool show_absent) const {
  return coordinator_.Read(
      [&](const Cluster& cluster) -> absl::StatusOr<v1::ListNodesResponse> {
        v1::ListNodesResponse response;
        for (const auto& [name, node] : cluster.nodes().records()) {
          if (node.connected || show_absent)
            *response.add_nodes() = NodeTable::Describe(node);
        }
        return response;
      });
}

absl::StatusOr<v1::ListUsageResponse> JobApi::ListUsage() const {
  return coordinator_.Read(
      [](const Cluster& cluster) -> absl::StatusOr<v1::ListUsageResponse> {
        v1::ListUsageResponse response;
        for (const auto& [name, stored] : cluster.ledger().users()) {
          v1::UserUsage& user = *response.add_users();
          user.set_user(name);
          *user.mutable_usage() = stored.usage();
          user.set_recent_device_seconds(cluster.ledger().RecentSeconds(name));
        }
        return response;
      });
}

absl::StatusOr<v1::Diagnosis> JobApi::DiagnoseJob(const std::string& id) const {
  return coordinator_.Read(
      [&](const Cluster& cluster) -> absl::StatusOr<v1::Diagnosis> {
        ASSIGN_OR_RETURN(const JobRecord* record, cluster.FindJob(id));
        return cluster.Diagnose(*record);
      });
}

absl::StatusOr<v1::Job> JobApi::ChangeJob(
    const Caller& caller, const event::JobRequest& request) const {
  constexpr std::array kVerbs = {"cancel", "pause", "resume", "delete"};
  return ChangeOwnJob(caller, request.id,
                      kVerbs.at(static_cast<int>(request.verb)), request);
}

absl::StatusOr<v1::Job> JobApi::MoveJob(
    const Caller& caller, const event::MoveRequest& request) const {
  return ChangeOwnJob(caller, request.id, "move", request);
}

absl::StatusOr<v1::Job> JobApi::ChangeOwnJob(const Caller& caller,
                                             const std::string& id,
                                             const std::string& verb,
                                             const ClusterEvent& event) const {
  v1::Job job;
  RETURN_IF_ERROR(coordinator_.Commit([&](Transaction& held) {
    RETURN_IF_ERROR(CheckOwnsJob(caller, held.cluster(), id, verb));
    RETURN_IF_ERROR(held.Apply(event));
    held.RecordChange(caller.name, verb, id);
    if (const JobRecord* record = held.cluster().jobs().Find(id))
      job = held.cluster().Describe(*record);
    return absl::OkStatus();
  }));
  return job;
}

absl::StatusOr<v1::Node> JobApi::DrainNode(
    const Caller& caller, const event::DrainRequest& request) const {
  v1::Node node;
  RETURN_IF_ERROR(coordinator_.Commit([&](Transaction& held) {
    RETURN_IF_ERROR(held.Apply(request));
    held.RecordChange(caller.name, request.undo ? "undrain" : "drain",
                      request.node);
    node =
        NodeTable::Describe(held.cluster().nodes().records().at(request.node));
    return absl::OkStatus();
  }));
  return node;
}

absl::StatusOr<JobTrace> JobApi::TraceJob(
    const Caller& caller, const v1::TraceJobRequest& request,
    const std::function<bool()>& cancelled) const {
  const std::string& id = request.id();
  RETURN_IF_ERROR(coordinator_.Transact([&](Transaction& held) {
    RETURN_IF_ERROR(CheckOwnsJob(caller, held.cluster(), id, "trace"));
    return held.traces().Begin(id, request.steps());
  }));
  const absl::Cleanup forget = [&] {
    coordinator_
        .Transact([&](Transaction& held) {
          held.traces().End(id);
          return absl::OkStatus();
        })
        .IgnoreError();
  };
  std::optional<JobTrace> trace;
  const auto poll = [&](Transaction& held) -> absl::Status {
    ASSIGN_OR_RETURN(const JobRecord* record, held.cluster().FindJob(id));
    std::vector<action::TellAgent> orders;
    ASSIGN_OR_RETURN(trace, held.traces().Poll(*record, held.uptime(), orders));
    if (!orders.empty()) held.RecordChange(caller.name, "trace", id);
    for (action::TellAgent& order : orders) held.Tell(std::move(order));
    return absl::OkStatus();
  };
  for (; !cancelled();
       std::this_thread::sleep_for(std::chrono::milliseconds(50))) {
    RETURN_IF_ERROR(coordinator_.Transact(poll));
    if (trace) return *std::move(trace);
  }
  return absl::CancelledError("The caller has gone.");
}

absl::StatusOr<JobApi::Overview> JobApi::Survey(size_t most) const {
  return coordinator_.Read(
      [&](const Cluster& cluster) -> absl::StatusOr<Overview> {
        Overview overview{.total = cluster.jobs().by_age().size()};
        for (const bool with_gang : {true, false}) {
          for (const auto& [age, record] :
               std::views::reverse(cluster.jobs().by_age())) {
            if (overview.jobs.size() == most) return overview;
            if (record->has_gang() == with_gang)
              overview.jobs.push_back(cluster.Summarize(*record));
          }
        }
        return overview;
      });
}

// The lock is taken for one job at a time, so that a scrape delays nobody long.
void JobApi::Collect(MetricSet& metrics) const {
  const auto now = google::protobuf::util::TimeUtil::GetCurrentTime();
  std::vector<std::string> ids;
  coordinator_
      .Transact([&](Transaction& held) {
        AddClusterMetrics(held.cluster(), now, metrics);
        for (const auto& [age, record] : held.cluster().jobs().by_age()) {
          if (record->job().attempt() > 0 && !record->job().has_end_time())
            ids.push_back(record->id());
        }
        return absl::OkStatus();
      })
      .IgnoreError();
  for (const std::string& id : ids) {
    v1::Diagnosis diagnosis;
    const absl::StatusOr<v1::Job> job = coordinator_.Read(
        [&](const Cluster& cluster) -> absl::StatusOr<v1::Job> {
          ASSIGN_OR_RETURN(const JobRecord* record, cluster.FindJob(id));
          if (record->has_gang()) diagnosis = cluster.Diagnose(*record);
          return record->job();
        });
    if (job.ok()) AddJobMetrics(*job, diagnosis, now, metrics);
  }
}

}  // namespace lockstep
