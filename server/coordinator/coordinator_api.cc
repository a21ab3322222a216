// Coordinator: what users ask of it.
#include <algorithm>
#include <limits>
#include <ranges>

#include "absl/strings/numbers.h"
#include "base/checksum.h"
#include "base/secrets.h"
#include "base/text.h"
#include "proto/message_io.h"
#include "server/coordinator/coordinator.h"
#include "server/coordinator/job_admission.h"

namespace lockstep {
namespace {

constexpr size_t kMaxRequestIdBytes = 128;
constexpr int kMaxPageSize = 1000;
// A listing lets others have the lock after this many jobs.
constexpr int kJobsListedAtOnce = 200;

bool PassesFilter(const v1::Job& job, const v1::ListJobsRequest& request) {
  return (request.name().empty() || job.name() == request.name()) &&
         (request.states().empty() ||
          std::ranges::count(request.states(), job.state()) > 0);
}

v1::Job PreviewOf(const Resolution& resolution, const v1::JobSpec& fitted) {
  v1::Job preview;
  preview.set_name(fitted.name());
  preview.set_total_steps(fitted.training().steps());
  *preview.mutable_spec() = fitted;
  *preview.mutable_shape() = resolution.job.shape();
  preview.mutable_notices()->Add(resolution.notices.begin(),
                                 resolution.notices.end());
  return preview;
}

}  // namespace

absl::StatusOr<v1::Job> Coordinator::CreateJob(
    const v1::CreateJobRequest& request) {
  if (request.request_id().size() > kMaxRequestIdBytes) {
    return InvalidArgument("request_id is over {} bytes long. Shorten it.",
                           kMaxRequestIdBytes);
  }
  const std::string request_id =
      request.validate_only() ? "" : request.request_id();
  const std::string checksum =
      Checksum().Add(SerializeCanonically(request.spec())).Hex();
  Lock lock(mutex_);
  // First, since the job's files may be gone by the time of a repeat.
  ASSIGN_OR_RETURN(auto repeat, FindRepeat(lock, request_id, checksum));
  if (repeat) return *std::move(repeat);
  const std::vector<DevicePool> pools = cluster_.PresentPools();

  lock.unlock();  // This reads files, and may ask the Hub.
  ASSIGN_OR_RETURN(Resolution resolution,
                   AdmitJob(request.spec(), allowed_, checks_first_records_,
                            [this] { return !CheckReady().ok(); }));
  ASSIGN_OR_RETURN(v1::JobSpec fitted, FitNewJob(resolution.job, pools));
  const std::string output_dir = RepairUtf8(RealPath(fitted.output_dir()));
  std::string inputs = resolution.job.SerializeAsString();

  lock.lock();
  if (request.validate_only()) {
    RETURN_IF_ERROR(cluster_.CheckOutputIsFree(output_dir));
    return PreviewOf(resolution, fitted);
  }
  ASSIGN_OR_RETURN(repeat, FindRepeat(lock, request_id, checksum));
  if (repeat) return *std::move(repeat);
  // Random, so that another coordinator's workers are not mistaken for ours.
  std::string id;
  while (id.empty() || cluster_.FindJob(id).ok()) id = "job-" + RandomHex(4);
  RETURN_IF_ERROR(Apply(Cluster::JobSubmitted{
      id, std::move(resolution.job), std::move(fitted),
      std::move(resolution.notices), request_id, checksum, output_dir}));
  pending_.batch.new_inputs[id] = std::move(inputs);
  v1::Job job = cluster_.Describe(**cluster_.FindJob(id));
  RETURN_IF_ERROR(AwaitCommit(lock));
  return job;
}

absl::StatusOr<std::optional<v1::Job>> Coordinator::FindRepeat(
    Lock& lock, const std::string& request_id, const std::string& checksum) {
  RETURN_IF_ERROR(CheckOpen());
  const JobRecord* record = cluster_.FindRequest(request_id);
  if (record == nullptr) return std::nullopt;
  if (record->stored.request_checksum() != checksum) {
    return Error(absl::StatusCode::kAlreadyExists,
                 "That request id made {}, whose spec is different. Use a new "
                 "id for a new job.",
                 record->id());
  }
  v1::Job job = cluster_.Describe(*record);
  RETURN_IF_ERROR(AwaitCommit(lock));  // The first may not be on disk yet.
  return job;
}

absl::StatusOr<v1::Job> Coordinator::GetJob(const std::string& id) {
  const Lock lock(mutex_);
  RETURN_IF_ERROR(CheckOpen());
  ASSIGN_OR_RETURN(const JobRecord* record, cluster_.FindJob(id));
  return cluster_.Describe(*record);
}

absl::StatusOr<v1::ListJobsResponse> Coordinator::ListJobs(
    const v1::ListJobsRequest& request) {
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
  for (;; std::this_thread::yield()) {
    const Lock lock(mutex_);
    RETURN_IF_ERROR(CheckOpen());
    auto entry = cluster_.jobs().upper_bound(after);
    for (int i = 0; i < kJobsListedAtOnce; ++i, after = (entry++)->first) {
      if (entry == cluster_.jobs().end()) return response;
      if (!PassesFilter(entry->second->job(), request)) continue;
      if (response.jobs_size() == size) {
        response.set_next_page_token(std::to_string(after));
        return response;
      }
      *response.add_jobs() = cluster_.Summarize(*entry->second);
    }
  }
}

absl::StatusOr<Coordinator::Overview> Coordinator::Survey(size_t most) {
  const Lock lock(mutex_);
  RETURN_IF_ERROR(CheckOpen());
  Overview overview{.total = cluster_.jobs().size()};
  for (const bool with_gang : {true, false}) {
    for (const auto& [age, record] : std::views::reverse(cluster_.jobs())) {
      if (overview.jobs.size() == most) return overview;
      if (record->has_gang() == with_gang)
        overview.jobs.push_back(cluster_.Summarize(*record));
    }
  }
  return overview;
}

absl::StatusOr<v1::Job> Coordinator::ChangeJob(
    const Cluster::JobRequest& request) {
  Lock lock(mutex_);
  RETURN_IF_ERROR(Apply(request));
  const absl::StatusOr<const JobRecord*> record = cluster_.FindJob(request.id);
  v1::Job job = record.ok() ? cluster_.Describe(**record) : v1::Job();
  RETURN_IF_ERROR(AwaitCommit(lock));
  return job;
}

absl::StatusOr<v1::ListNodesResponse> Coordinator::ListNodes(bool show_absent) {
  const Lock lock(mutex_);
  RETURN_IF_ERROR(CheckOpen());
  v1::ListNodesResponse response;
  for (const auto& [name, node] : cluster_.nodes().records()) {
    if (node.connected || show_absent)
      *response.add_nodes() = NodeTable::Describe(node);
  }
  return response;
}

absl::StatusOr<v1::Node> Coordinator::DrainNode(
    const Cluster::DrainRequest& request) {
  Lock lock(mutex_);
  RETURN_IF_ERROR(Apply(request));
  v1::Node node =
      NodeTable::Describe(cluster_.nodes().records().at(request.node));
  RETURN_IF_ERROR(AwaitCommit(lock));
  return node;
}

absl::StatusOr<Coordinator::Page> Coordinator::ReadHistory(
    const std::string& id, Series series, bool follow, int64_t& cursor,
    std::weak_ptr<HistoryReader> reader) {
  if (cursor < 0) return InvalidArgument("after_cursor must be 0 or more.");
  {
    const Lock lock(mutex_);
    RETURN_IF_ERROR(CheckOpen());
    RETURN_IF_ERROR(cluster_.FindJob(id).status());
    History& history = histories_[id];
    if (cursor >= history.stored[series]) {
      if (!follow || history.end_is_stored) return Page{.last = true};
      std::erase_if(history.readers,
                    [](const auto& other) { return other.expired(); });
      history.readers.push_back(std::move(reader));
      return Page{};
    }
  }
  ASSIGN_OR_RETURN(auto entries, store_->Read(id, series, cursor));
  const bool deleted = entries.empty();
  return Page{std::move(entries), deleted};
}

}  // namespace lockstep
