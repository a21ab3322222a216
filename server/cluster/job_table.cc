#include "server/cluster/job_table.h"

#include <algorithm>

namespace lockstep {
namespace {

// The first release did not store the real path.
const std::string& RealOutputOf(const JobRecord& record) {
  return record.stored.real_output_dir().empty()
             ? record.stored.spec().output_dir()
             : record.stored.real_output_dir();
}

}  // namespace

using internal::StoredJob;
using v1::Job;

JobRecord& JobTable::Add(StoredJob stored, v1::ResolvedJob resolved) {
  if (stored.created() == 0) {
    stored.set_created(++counter_);
    stored.set_arrived(counter_);
  }
  counter_ = std::max({counter_, stored.arrived(), stored.ended()});
  JobRecord& record = records_[stored.job().id()];
  record.stored = std::move(stored);
  record.resolved = std::move(resolved);
  Index(record);
  return record;
}

void JobTable::Enqueue(JobRecord& record, bool keeps_place) {
  if (!keeps_place) record.stored.set_arrived(++counter_);
  record.job().set_state(Job::QUEUED);
  Index(record);
  transition_.NoteQueued(record.id());
  transition_.Reschedule();
}

void JobTable::Pause(JobRecord& record, const std::string& message) {
  line_.erase(record.key());
  record.share = {};
  record.job().set_state(Job::PAUSED);
  record.job().set_message(message);
  transition_.Publish(record);
  transition_.Reschedule();
}

void JobTable::End(JobRecord& record, Job::State state,
                   const std::string& message) {
  // A chain of jobs can be too long for recursion.
  std::vector<JobRecord*> ending = {&record};
  record.job().set_state(state);
  record.job().set_message(message);
  if (state == Job::FAILED) ++tally_.failed_jobs;
  for (size_t i = 0; i < ending.size(); ++i) {
    JobRecord& ended = *ending[i];
    line_.erase(ended.key());
    *ended.job().mutable_end_time() = transition_.time();
    ended.job().clear_idle();
    ended.stored.set_ended(++counter_);
    Index(ended);
    transition_.Publish(ended);
    for (const auto& [age, later] : deferred_) {
      if (later->job().after() != ended.id()) continue;
      if (ended.job().state() == Job::SUCCEEDED) {
        MeetPrerequisite(*later);
        continue;
      }
      later->job().set_state(Job::CANCELLED);
      later->job().set_message(fmt::format(
          "It was to start after {}, which did not succeed.", ended.id()));
      ending.push_back(later);
    }
  }
  transition_.Reschedule();
}

void JobTable::MeetPrerequisite(JobRecord& record) {
  record.stored.set_prerequisite(StoredJob::MET);
  transition_.Add(action::JobChanged{record.id()});
}

void JobTable::Forget(JobRecord& record) {
  std::string id = record.id();  // It must outlast the record.
  by_age_.erase(record.stored.created());
  by_request_.erase(record.stored.request_id());
  ended_.erase(record.stored.ended());
  ended_in_storage_.erase(record.stored.ended());
  records_.erase(id);
  transition_.Add(action::JobChanged{std::move(id)});
}

void JobTable::ForgetOldest() {
  while (ended_.size() > kMaxEndedJobs) Forget(*ended_.begin()->second);
}

JobRecord* JobTable::Find(const std::string& id) {
  const auto found = records_.find(id);
  return found == records_.end() ? nullptr : &found->second;
}

const JobRecord* JobTable::Find(const std::string& id) const {
  const auto found = records_.find(id);
  return found == records_.end() ? nullptr : &found->second;
}

const JobRecord* JobTable::FindRequest(const std::string& request_id) const {
  const auto found = by_request_.find(request_id);
  return found == by_request_.end() ? nullptr : found->second;
}

JobRecord* JobTable::FindLive(const internal::WorkerId& id) {
  JobRecord* record = Find(id.job_id());
  return record != nullptr && record->job().attempt() == id.attempt() &&
                 record->IsLive(id.rank())
             ? record
             : nullptr;
}

std::vector<std::string> JobTable::ReadyToResolve() const {
  std::vector<std::string> ids;
  for (const auto& [age, record] : deferred_) {
    if (record->stored.prerequisite() == StoredJob::MET)
      ids.push_back(record->id());
  }
  return ids;
}

absl::Status JobTable::CheckRoomFor(size_t jobs) const {
  if (jobs == 0 || waiting() + jobs <= kMaxWaitingJobs) return absl::OkStatus();
  return Error(absl::StatusCode::kResourceExhausted,
               "{} jobs are queued or paused, and the limit is {}. Cancel "
               "some, or wait.",
               waiting(), kMaxWaitingJobs);
}

absl::Status JobTable::CheckOutputIsFree(
    const std::string& real_output_dir) const {
  for (const auto& [id, record] : records_) {
    if (RealOutputOf(record) != real_output_dir ||
        record.job().has_end_time() ||
        record.stored.attempt().intent() == StoredJob::CANCEL)
      continue;
    return FailedPrecondition(
        "output_dir {} is in use by {}, which has not ended. Cancel that job, "
        "or choose another folder.",
        record.stored.spec().output_dir(), id);
  }
  return absl::OkStatus();
}

const JobRecord* JobTable::FindByOutput(
    const std::string& real_output_dir) const {
  for (const auto& [age, record] : by_age_) {
    if (RealOutputOf(*record) == real_output_dir) return record;
  }
  return nullptr;
}

void JobTable::Index(JobRecord& record) {
  by_age_[record.stored.created()] = &record;
  if (!record.stored.request_id().empty())
    by_request_[record.stored.request_id()] = &record;
  deferred_.erase(record.stored.created());
  if (record.job().has_end_time()) {
    if (record.job().in_storage()) {
      ended_in_storage_.insert(record.stored.ended());
    } else {
      ended_[record.stored.ended()] = &record;
    }
    v1::ResolvedJob shape_alone;
    *shape_alone.mutable_shape() = record.resolved.shape();
    record.resolved = std::move(shape_alone);
  } else if (record.is_deferred()) {
    deferred_[record.stored.created()] = &record;
  } else if (record.job().state() != Job::PAUSED) {
    line_[record.key()] = &record;
  }
}

}  // namespace lockstep
