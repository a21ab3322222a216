#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "server/cluster/transition.h"

namespace lockstep {

// The jobs, and the indexes over them. Records stay where they are until they
// are forgotten.
// Ownership: borrows the transition.
class JobTable {
 public:
  // Since this table was made.
  struct Tally {
    int64_t restarts = 0;
    int64_t failed_jobs = 0;
  };

  explicit JobTable(Transition& transition) : transition_(transition) {}

  // A job with no `created` is new, and is given one.
  JobRecord& Add(internal::StoredJob stored, v1::ResolvedJob resolved);
  // At the back of its priority, unless it `keeps_place`.
  void Enqueue(JobRecord& record, bool keeps_place);
  void Pause(JobRecord& record, const std::string& message);
  // Also settles the jobs that wait for this one.
  void End(JobRecord& record, v1::Job::State state, const std::string& message);
  void MeetPrerequisite(JobRecord& record);
  void Forget(JobRecord& record);
  void ForgetOldest();

  // Each gives null if there is none.
  JobRecord* Find(const std::string& id);
  const JobRecord* Find(const std::string& id) const;
  const JobRecord* FindRequest(const std::string& request_id) const;
  // The job of a worker that has not exited.
  JobRecord* FindLive(const internal::WorkerId& id);

  // The ids of the jobs whose prerequisite is met, oldest first.
  std::vector<std::string> ReadyToResolve() const;

  // Refuses more waiting jobs than the limit.
  absl::Status CheckRoomFor(size_t jobs) const;
  // Refuses the folder of a job that has not ended, unless it is being
  // cancelled.
  absl::Status CheckOutputIsFree(const std::string& real_output_dir) const;
  // The oldest job with that folder.
  const JobRecord* FindByOutput(const std::string& real_output_dir) const;

  std::map<std::string, JobRecord>& records() { return records_; }
  // By StoredJob.created.
  const std::map<int64_t, const JobRecord*>& by_age() const { return by_age_; }
  const JobLine& line() const { return line_; }
  // The part of the line that has a gang.
  JobLine& gangs() { return gangs_; }
  size_t waiting() const {
    return records_.size() - ended_.size() - ended_in_storage_.size() -
           gangs_.size();
  }
  Tally& tally() { return tally_; }
  const Tally& tally() const { return tally_; }

 private:
  void Index(JobRecord& record);

  Transition& transition_;
  std::map<std::string, JobRecord> records_;
  std::map<int64_t, const JobRecord*> by_age_;
  std::map<int64_t, JobRecord*> ended_;  // By StoredJob.ended.
  // Apart, since forgetting one would lose its model.
  std::set<int64_t> ended_in_storage_;
  std::map<int64_t, JobRecord*> deferred_;  // By StoredJob.created.
  std::map<std::string, const JobRecord*> by_request_;
  JobLine line_;
  JobLine gangs_;
  int64_t counter_ = 0;
  Tally tally_;
};

}  // namespace lockstep
