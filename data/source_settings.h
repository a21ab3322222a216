// What a job says about reading its sources.
#pragma once

#include <string>
#include <vector>

#include "data/cache_entry.h"
#include "data/token_shard.h"
#include "lockstep/v1/job_spec.pb.h"
#include "proto/preference_job.h"

namespace lockstep {

// `model_dir` is where the job's model lies on this machine, or "".
TextSettings TextSettingsOf(const v1::ResolvedJob& job,
                            const std::string& model_dir);

RowLayout RowLayoutOf(const v1::DataSpec& data);

// A pair's two sequences share a row.
int64_t RowLengthOf(const v1::JobSpec& spec);

// One source with its files.
// Ownership: borrows the job.
struct SourceSettings {
  // Refuses a source that has both token shards and other files.
  absl::StatusOr<bool> HoldsShards() const;

  Corpus AsCorpus() const;

  // The same on every node, unlike a path in the Hub's cache.
  std::string FileNameAt(int index) const;

  // Refuses to guess the type of bare ids where there is reason for doubt.
  absl::StatusOr<TokenShard> OpenShard(const std::string& path) const;

  const v1::ResolvedJob& job;
  const v1::DataSource& source;
  const v1::ResolvedJob::Files& files;
};

}  // namespace lockstep
